"""What the driver does, case by case.

A step is an action, its result, and the state that the process is in afterwards. actions.py defines
the actions, and subject.py the words that set a process up.
"""

from typing import NamedTuple

RUNNING, LOCKED, CHECKPOINTED = "running", "locked", "checkpointed"
# Results other than a code. ANY is only recorded.
HANGS, GARBAGE, ANY = "hangs", "garbage", "any"
CODES = {0, 1, 2, 3, 100, 304, 401, 600, 801, 999}
# Where a case can run.
GPU, NO_GPU, EITHER = "a GPU", "no GPU", "either"


class Step(NamedTuple):
    action: str
    result: object = 0
    state: str | None = None


class Case(NamedTuple):
    name: str
    needs: str
    subject: str
    steps: list
    variables: dict = {}  # noqa: RUF012
    # The first release of the driver that it is for, and the first that it is not for.
    releases: tuple = (0, 10_000)
    gpus: int = 1
    # "older" or "newer": the caller has another libcuda than the subject, across release 590.
    caller: str = ""
    # If not, the steps are only the fake's guess, and a real GPU may differ without failing.
    is_known: bool = True
    # It may hang the driver or fill a GPU that others use, so it runs only if it is named.
    is_risky: bool = False


PARK = [Step("lock", 0, LOCKED), Step("checkpoint", 0, CHECKPOINTED)]
UNPARK = [Step("restore", 0, LOCKED), Step("unlock", 0, RUNNING)]
SAME = [Step("has the same bytes", True)]
WRONG_STATE = [Step(call, 401, RUNNING) for call in ("checkpoint", "restore", "unlock")]
NOT_CUDA = [Step(call, 3) for call in ("find", "state", "lock")]
LEFT_OUT = [Step("holds device files", False), Step("survey", "left out")]
JOB = "CUDA_CHECKPOINT_JOB_FILE"

CASES = [
    Case("a process without CUDA", EITHER, "plain", [*NOT_CUDA, *LEFT_OUT]),
    Case("a process that has gone", EITHER, "plain", [Step("exit", None), Step("find", 304)]),
    Case("a forked child", EITHER, "init fork", NOT_CUDA),
    Case(
        "cuInit without a GPU",
        NO_GPU,
        "init",
        [Step("cuInit", 100), Step("find"), *WRONG_STATE, Step("lock", 801, RUNNING), *LEFT_OUT],
    ),
    *(
        Case(
            f"a job file that is {what}",
            EITHER,
            "init",
            [Step("cuInit", 304), Step("find"), Step("lock", 801, RUNNING), *LEFT_OUT],
            variables={JOB: value},
            releases=(590, 10_000),
        )
        for what, value in (("an empty name", ""), ("missing", "/no/such/job"))
    ),
    Case(
        "the answer to an abandoned call, before 590",
        NO_GPU,
        "init",
        [Step("stop", None), Step("lock", HANGS), Step("continue", None), Step("state", 801)],
        releases=(0, 590),
    ),
    Case(
        "a round trip",
        GPU,
        "init context",
        [
            Step("cuInit"),
            Step("find"),
            *WRONG_STATE,
            Step("survey", "taken"),
            Step("holds device files", True),
            Step("is listed by NVML", True),
            Step("lock", 0, LOCKED),
            Step("lock", 401, LOCKED),
            Step("has to wait", True),
            Step("checkpoint", 0, CHECKPOINTED),
            Step("has grown by NVML's estimate at most", True),
            Step("holds device files", False),
            Step("is listed by NVML", False),
            Step("find"),
            Step("unlock", 401, CHECKPOINTED),
            *UNPARK,
            *SAME,
        ],
    ),
    Case("warmpod's own passes", GPU, "init context", [Step("park and unwind", "ok"), *SAME]),
    Case(
        "a map of each GPU to itself",
        GPU,
        "init context",
        [*PARK, Step("restore in place", 0, LOCKED), Step("unlock", 0, RUNNING), *SAME],
        releases=(580, 10_000),
    ),
    Case(
        "a move to the next GPU",
        GPU,
        "init context",
        [*PARK, Step("restore elsewhere", 0, LOCKED), Step("unlock", 0, RUNNING), *SAME],
        releases=(580, 10_000),
        gpus=2,
    ),
    Case("pinned memory", GPU, "init context pinned", [*PARK, *UNPARK, *SAME]),
    Case(
        "NVML beside CUDA",
        GPU,
        "init context nvml",
        [*PARK, Step("holds device files", False), *UNPARK, *SAME],
    ),
    Case(
        "cuInit alone",
        GPU,
        "init",
        [
            Step("is listed by NVML", False),
            Step("survey", "taken"),
            *PARK,
            Step("holds device files", False),
            *UNPARK,
        ],
        is_known=False,
    ),
    Case(
        "cuInit and NVML without a context, as in vLLM's front process",
        GPU,
        "init nvml",
        [Step("survey", "taken"), *PARK, Step("holds device files", False), *UNPARK],
        is_known=False,
    ),
    Case(
        "NVML that has been shut down",
        GPU,
        "nvml close_nvml",
        LEFT_OUT,
        is_known=False,
    ),
    Case(
        "memory from cuMemCreate",
        GPU,
        "init context created",
        [Step("survey", "taken"), *PARK, Step("holds device files", False), *UNPARK, *SAME],
    ),
    Case(
        "a cache from cuMemCreate that is released and made again",
        GPU,
        "init context created released_cache",
        [*PARK, *UNPARK, Step("make the cache again", True), *SAME],
    ),
    Case(
        "a CUDA call while the GPU is released",
        GPU,
        "init context",
        [*PARK, Step("has to wait", True), Step("look at its threads", ANY), *UNPARK, *SAME],
        is_known=False,
    ),
    Case(
        "a file's pages in place of the GPU's copy",
        GPU,
        "init context large",
        [*PARK, Step("map the copy from a file", ANY), *UNPARK, *SAME],
        is_known=False,
    ),
    Case(
        "NVML alone",
        GPU,
        "nvml",
        [Step("holds device files", True), Step("find", 3), Step("survey", "refused")],
        is_known=False,
    ),
    Case(
        "no visible GPU",
        GPU,
        "init",
        [
            Step("cuInit", 100),
            Step("holds device files", True),
            Step("lock", 801, RUNNING),
            Step("survey", "refused"),
        ],
        variables={"CUDA_VISIBLE_DEVICES": ""},
        is_known=False,
    ),
    Case(
        "a child forked with a context",
        GPU,
        "init context fork",
        [Step("holds device files", True), Step("find", 3), Step("survey", "refused")],
    ),
    Case(
        "a caller without cuInit",
        GPU,
        "init context",
        [*PARK, Step("restore without cuInit if persistent", 0, LOCKED), Step("unlock"), *SAME],
    ),
    Case(
        "PyTorch with a CUDA graph",
        GPU,
        "torch",
        [Step("survey", "taken"), *PARK, Step("holds device files", False), *UNPARK, *SAME],
    ),
    Case(
        "CUDA IPC in a job",
        GPU,
        "job init context ipc",
        [Step("park and unwind", "ok"), *SAME],
        releases=(610, 10_000),
    ),
    Case("copies through pinned buffers", GPU, "plain", [Step("save and load", True)]),
    Case(
        "custom storage",
        GPU,
        "init context",
        [Step("park in files and unwind", "ok"), *SAME],
        releases=(615, 10_000),
    ),
    Case(
        "custom storage in a job",
        GPU,
        "job init context ipc",
        [Step("park in files and unwind", "ok"), *SAME],
        releases=(615, 10_000),
    ),
    # The record's seconds for the two restores tell what faulting the zeros in beforehand saves.
    *(
        Case(f"zeros that are {how}", GPU, "init context zeros", [*PARK, step, *UNPARK, *SAME])
        for how, step in (
            ("left out", Step("drop zero pages", ANY)),
            ("faulted in first", Step("drop zero pages and fault them in", ANY)),
        )
    ),
    Case(
        "a lock during a long kernel",
        GPU,
        "init context busy",
        [Step("lock briefly", 600, RUNNING), Step("lock", 0, LOCKED), Step("unlock", 0, RUNNING)],
        is_known=False,
        is_risky=True,
    ),
    Case(
        "a stopped process",
        GPU,
        "init context",
        [
            Step("stop", None),
            Step("find"),
            Step("lock", HANGS),
            Step("continue", None),
            Step("unwind", "ok"),
            Step("park and unwind", "ok"),
            *SAME,
        ],
        is_risky=True,
    ),
    *(
        Case(
            f"a caller with {article} {age} libcuda",
            EITHER,
            "init",
            [Step("find"), Step("state", result)],
            caller=age,
            is_known=False,
            is_risky=True,
        )
        for article, age, result in (("an", "older", GARBAGE), ("a", "newer", HANGS))
    ),
    Case(
        "a restore onto a full GPU",
        GPU,
        "init context large",
        [
            *PARK,
            Step("fill the GPU", None),
            Step("restore", 2, CHECKPOINTED),
            Step("empty the GPU", None),
            Step("restore", 304, CHECKPOINTED),
            Step("unlock", 401, CHECKPOINTED),
        ],
        is_risky=True,
    ),
    Case(
        "a map that leaves out an unused GPU",
        GPU,
        "init context",
        [*PARK, Step("restore with half a map", 1, CHECKPOINTED)],
        releases=(580, 10_000),
        gpus=2,
        is_risky=True,
    ),
    Case(
        "managed memory",
        GPU,
        "init context managed",
        [
            Step("survey", "refused"),
            Step("lock", 0, LOCKED),
            Step("checkpoint", 801, LOCKED),
            Step("unlock", 0, RUNNING),
            Step("has the same bytes", False),
        ],
        is_known=False,
        is_risky=True,
    ),
    Case(
        "CUDA IPC without a job",
        GPU,
        "init context ipc",
        [*PARK, Step("restore", 1, CHECKPOINTED)],
        is_known=False,
        is_risky=True,
    ),
    Case(
        "exported memory",
        GPU,
        "init context export",
        [Step("survey", "taken"), Step("lock", 0, LOCKED), Step("checkpoint", HANGS)],
        is_known=False,
        is_risky=True,
    ),
]


def chosen(names):
    """With no names, the cases that cannot hang the driver. The others come last."""
    cases = [case for case in CASES if (case.name in names if names else not case.is_risky)]
    return sorted(cases, key=lambda case: case.is_risky)
