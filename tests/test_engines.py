"""The engine adapters in a real Python, with packages that have only the engines' outlines."""

import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tests.engine_outlines import write_outlines
from warmpod.api.errors import SnapshotError
from warmpod.lifecycle.plan import CaptureOptions, CapturePlan, ColdPlan, Container, Pod
from warmpod.lifecycle.state_dir import StateDir
from warmpod.shim.workload import agents, verify
from warmpod.shim.workload.hooks import Hooks
from warmpod.snapshot import guest_files
from warmpod.snapshot.host import Gpu
from warmpod.snapshot.ondisk import Layout

SERVERS = {
    "vllm": """
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.async_llm import AsyncLLM
given = json.loads(os.environ.get("GIVEN", "{}"))
server = AsyncLLM(EngineArgs(**given).create_engine_config())""",
    "sglang": """
from sglang.srt.server_args import prepare_server_args
from sglang.srt.managers.tokenizer_manager import TokenizerManager
server = TokenizerManager(prepare_server_args(sys.argv[1:]))""",
    "vllm worker": """
from types import SimpleNamespace as Part
from vllm.v1.worker.worker_base import WorkerBase
WorkerBase(vllm_config=Part(parallel_config=Part(**json.loads(os.environ["GIVEN"]))))""",
    "sglang worker": """
from types import SimpleNamespace
from sglang.srt.managers.scheduler import Scheduler
Scheduler(SimpleNamespace(**json.loads(os.environ["GIVEN"])))""",
    "helper": "import vllm",
    "bystander": "import importlib.util; assert importlib.util.find_spec('vllm')",
}
SERVE = """
async def serve():
    print(globals().get("shown", os.environ.get("NCCL_RAS_ENABLE")), flush=True)
    await asyncio.get_running_loop().run_in_executor(None, sys.stdin.read)
asyncio.run(serve())
"""


@pytest.fixture
def start(node, tmp_path, monkeypatch):
    folder, gpus = StateDir(str(tmp_path)), (Gpu("GPU-0", 0, "H100"),)
    plan = ColdPlan(
        settings=node, container=Container(id="", name="", pod=Pod("", "", ""), gpus=gpus)
    )
    agents.prepare(folder, plan)
    monkeypatch.setattr(guest_files, "MOUNT", folder.guest)
    monkeypatch.chdir(tmp_path)
    children = []

    def start(package, version, *arguments, first="", then="", **variables):
        write_outlines(tmp_path, version)
        child = subprocess.Popen(
            [
                sys.executable,
                "-Bc",
                f"import asyncio, json, os, sys\n{first}\n{SERVERS[package]}\n{then}{SERVE}",
                *arguments,
            ],
            env={"PYTHONPATH": os.path.join(folder.guest, "python"), **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        children.append(child)
        child.variable = child.stdout.readline().strip()
        hooks = Hooks(folder, plan, child, child.pid)
        hooks.recognise_engine()
        hooks.plan = plan
        return child, hooks

    yield start
    for child in children:
        child.kill()
        child.wait()


def calls(child):
    return child.communicate()[0].splitlines()


def test_vllm_drops_its_cache_for_the_capture_alone(start):
    child, hooks = start("vllm", "0.33.1", NCCL_IB_DISABLE="0")

    with hooks.prepared():
        assert hooks.engine.released == (child.pid,)

    assert child.variable == "0"
    assert {"--enable-cumem-allocator", "NCCL_RAS_ENABLE=0"} < set(hooks.engine.settings)
    assert "NCCL_IB_DISABLE" not in str(hooks.engine)
    assert calls(child) == [
        "pause_generation wait False",
        "release_kv_cache_memory",
        "collective_rpc checkpoint_prepare",
        "collective_rpc checkpoint_restore",
        "wake_up ['kv_cache']",
    ]


REQUEST_ON_A_SIGNAL = """
async def request():
    if hasattr(server, "add_request"):
        await server.add_request()
    else:
        [result async for result in server.generate_request({}, None)]
def on_signal(*_):
    loop = asyncio.get_running_loop()
    loop.call_soon_threadsafe(loop.create_task, request())
import signal; signal.signal(signal.SIGUSR1, on_signal)
"""


@pytest.mark.parametrize(
    ("package", "version", "call"),
    [("vllm", "0.36.0", "add_request"), ("sglang", "1.0.1", "generate")],
)
def test_request_waits_in_a_sleeping_engine_and_asks_for_a_wake(start, package, version, call):
    child, hooks = start(package, version, then=REQUEST_ON_A_SIGNAL)

    with hooks.agents.waiting_requests() as is_waiting:
        assert hooks.hold_requests() == {"held"}
        hooks.release_engine()
        assert not is_waiting()
        child.send_signal(signal.SIGUSR1)
        deadline = time.monotonic() + 10
        while not is_waiting():
            assert time.monotonic() < deadline
        hooks.resume_after_sleep()

    assert calls(child)[-2:] == ["checkpoint_restore", call]


@pytest.mark.parametrize(
    ("package", "version", "prepare"),
    [
        ("vllm", "0.35.0", "checkpoint_prepare"),
        ("vllm", "0.36.0", "checkpoint_prepare"),
        ("vllm", "0.99.0", "checkpoint_prepare"),
        ("sglang", "1.0.1", "checkpoint_prepare abort"),
        ("sglang", "2.0.0", "checkpoint_prepare abort"),
    ],
)
def test_engines_own_checkpoint_calls_are_used_if_it_has_them(start, package, version, prepare):
    child, hooks = start(package, version)

    with hooks.prepared():
        assert "had it release its KV cache" in str(hooks.engine)

    assert calls(child) == [prepare, "checkpoint_restore"]
    assert ("newer than any" in str(hooks.engine)) == (version in ("0.99.0", "2.0.0"))


def test_newer_engine_without_the_calls_keeps_its_cache(start):
    child, hooks = start("vllm", "0.99.0", NO_CALLS="1")

    with hooks.prepared():
        assert not hooks.engine.released

    assert calls(child) == []


def test_vllm_that_fails_while_it_prepares_is_killed(start):
    child, hooks = start("vllm", "0.36.0", PREPARING_FAILS="1")

    with pytest.raises(SnapshotError, match="was killed"), hooks.prepared():
        pass

    assert child.wait(10) == -9


OPTIONS = """
def options():
    front, core = server.model_config, server.core.vllm_config.model_config
    return [[each.enable_sleep_mode, each.enable_cumem_allocator] for each in (front, core)]"""


def test_vllms_server_never_sees_an_option_for_which_it_could_add_a_route(start):
    child, hooks = start("vllm", "0.36.0", then=OPTIONS)

    def options():
        found = hooks.agents.ask("call-for-answer", "__main__", "options", timeout=10)
        return json.loads(found[child.pid])

    before = options()
    with hooks.prepared():
        assert hooks.engine.released

    assert before == options() == [[False, False], [False, True]]


CLIENT = """
async def as_a_client():
    await getattr(server, os.environ["CALL"])("abort")"""


@pytest.mark.parametrize(
    "call", ["release_memory_occupation", "resume_memory_occupation", "checkpoint_prepare"]
)
def test_sglangs_clients_can_free_memory_only_if_the_user_turned_that_on(start, call):
    def ask(*arguments):
        child, hooks = start("sglang", "1.0.1", *arguments, then=CLIENT, CALL=call)
        hooks.agents.ask("call", "__main__", "as_a_client", timeout=10)
        return calls(child)

    assert ask("--enable-memory-saver") == [f"{call} abort"]
    with pytest.raises(agents.TaskError, match="needs --enable-memory-saver"):
        ask()


def test_sglang_drops_its_cache_for_the_capture_alone(start):
    child, hooks = start("sglang", "0.5.10.post1")

    with hooks.prepared():
        assert "--enable-memory-saver" in hooks.engine.settings

    assert calls(child) == [
        "pause_generation {}",
        "release_memory_occupation {'tags': ['kv_cache']} None",
        "resume_memory_occupation {'tags': ['kv_cache']} None",
        "continue_generation {}",
    ]


def test_sglang_that_cannot_pause_is_not_asked_to_resume_its_memory(start):
    child, hooks = start("sglang", "0.5.17", FAILS="pause_generation")

    with pytest.raises(SnapshotError, match="release step failed"), hooks.prepared():
        pass

    assert calls(child) == ["pause_generation {}", "continue_generation {}"]


@pytest.mark.parametrize(
    ("package", "version", "arguments", "variables"),
    [
        ("vllm", "0.35.0", ["--no-enable-sleep-mode"], {}),
        ("vllm", "0.36.0", ["--no-enable-cumem-allocator"], {}),
        ("vllm", "0.36.0", [], {"GIVEN": '{"model_share_config": {"export": true}}'}),
        ("vllm", "0.36.0", [], {"GIVEN": '{"monokernel": true}'}),
        ("vllm", "0.35.0", [], {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ("sglang", "1.0.1", ["--disaggregation-mode=decode"], {}),
        ("sglang", "1.0.1", ["--enable-paged-experts"], {}),
    ],
)
def test_users_own_choice_keeps_the_cache(start, package, version, arguments, variables):
    child, hooks = start(package, version, *arguments, **variables)

    with hooks.prepared():
        assert "--enable" not in str(hooks.engine)

    assert calls(child) == []


@pytest.mark.parametrize("version", ["0.30.0", "dev"])
def test_older_or_unknown_version_is_left_as_it_is(start, version):
    child, hooks = start("vllm", version)

    with hooks.prepared():
        assert str(hooks.engine).startswith(f"vLLM {version} has no adapter")

    assert (child.variable, calls(child)) == ("None", [])


def test_program_that_only_looks_for_an_engine_is_left_as_it_is(start):
    child, hooks = start("bystander", "0.35.0")

    assert (child.variable, hooks.engine) == ("None", None)


def test_engine_that_cannot_release_its_cache_is_woken_again(start):
    child, hooks = start("vllm", "0.33.0", FAILS="release_kv_cache_memory")

    with (
        pytest.raises(SnapshotError, match="release step failed: RuntimeError: busy"),
        hooks.prepared(),
    ):
        pass

    assert calls(child)[-1] == "wake_up ['kv_cache']"


@pytest.mark.parametrize(("version", "call"), [("0.33", "wake_up"), ("0.36", "checkpoint_restore")])
def test_engine_that_cannot_be_woken_is_killed(start, version, call):
    child, hooks = start("vllm", version, FAILS=call)

    with pytest.raises(SnapshotError, match="was killed"), hooks.prepared():
        pass

    assert child.wait(10) == -9


def checked(hooks, folder, on_demand=None, meanwhile=lambda: None, was_moved=True):
    """Takes the source pod through its check, and returns what asks it as a restored pod."""
    fields = {"fingerprint": None, "capture": CaptureOptions(image=""), "on_demand": on_demand}
    check = verify.SourceCheck(hooks, CapturePlan(**hooks.plan.fields(), **fields))
    with check.around_pause(lambda: was_moved):
        meanwhile()
    check.save(layout := Layout(str(folder)))
    manifest = SimpleNamespace(is_on_demand=on_demand is not None)
    return check.summary, lambda: verify.require_same(hooks, hooks.plan.container, layout, manifest)


@pytest.mark.parametrize(
    ("package", "version", "then", "request_made", "field"),
    [
        ("vllm", "0.31.0", "", ["generate"], "logprobs"),
        ("vllm", "0.36.0", "server.tasks = ('embed',)", ["encode embed"], "embedding"),
        ("sglang", "1.0.1", "", ["generate", "flush_cache"], "logprobs"),
        ("sglang", "0.5.10", "server.is_generation = 0", ["generate", "flush_cache"], "embedding"),
    ],
)
def test_engine_is_checked_with_one_request_and_no_annotation(
    start, tmp_path, package, version, then, request_made, field
):
    child, hooks = start(package, version, then=then)
    summary, as_restored = checked(hooks, tmp_path)

    assert summary.startswith("Restored pods must repeat") and "Left out" not in summary
    assert as_restored().startswith("It gave the source pod's answer to the test prompt for")
    (tmp_path / "damaged-0").touch()
    with pytest.raises(SnapshotError, match=rf"{field}\[0\] is -1.000001 and was -1.0"):
        as_restored()
    # Three for the source pod, and one for each restore.
    assert calls(child) == request_made * 5


@pytest.mark.parametrize(
    ("package", "version", "given"),
    [("vllm", "0.36.0", '{"data_parallel_size": 2}'), ("sglang", "1.0.1", '{"dp_size": 2}')],
)
def test_each_data_parallel_rank_is_checked(start, tmp_path, package, version, given):
    _, as_restored = checked(start(package, version, GIVEN=given)[1], tmp_path)

    (tmp_path / "damaged-1").touch()

    with pytest.raises(SnapshotError, match=r"line 2.logprobs"):
        as_restored()


@pytest.mark.parametrize("was_moved", [True, False])
def test_source_whose_answer_changed_is_killed_if_it_has_left_its_gpu(start, tmp_path, was_moved):
    child, hooks = start("vllm", "0.36.0")

    with pytest.raises(SnapshotError, match="after the pause, its answer") as raised:
        checked(hooks, tmp_path, meanwhile=(tmp_path / "damaged-0").touch, was_moved=was_moved)

    child.communicate()
    assert ("was killed" in raised.value.detail, child.returncode == -9) == (was_moved, was_moved)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"then": "server.tasks = ('transcription',)"}, "does not take a prompt of text alone"),
        ({"FAILS": "generate", "REFUSES": "1"}, "refused the request (ValueError: busy)"),
        ({"then": "del server; import gc; gc.collect()"}, "did not find its server"),
    ],
)
def test_engine_that_cannot_be_asked_is_captured_and_says_so(start, tmp_path, more, words):
    summary, _ = checked(start("vllm", "0.36.0", **more)[1], tmp_path)

    assert summary.startswith("Its answer is not checked") and words in summary
    assert not (tmp_path / "answers.json").exists()


ONCE = """
def logprob(rank):
    is_off = os.path.exists("once")
    if is_off:
        os.remove("once")
    return -1.0 - is_off
server.model.logprob = logprob"""


def test_source_that_differs_only_once_gives_no_snapshot_and_runs_on(start, tmp_path):
    child, hooks = start("vllm", "0.36.0", then=ONCE)

    with pytest.raises(SnapshotError, match="after the pause"):
        checked(hooks, tmp_path, meanwhile=(tmp_path / "once").touch)

    assert child.poll() is None


def test_engine_that_breaks_on_the_request_is_not_captured(start, tmp_path):
    with pytest.raises(SnapshotError, match="answer step failed: RuntimeError"):
        checked(start("vllm", "0.36.0", FAILS="generate")[1], tmp_path)


def test_engine_that_has_served_keeps_its_prefix_cache(start, tmp_path):
    child, hooks = start("sglang", "1.0.1")

    checked(hooks, tmp_path, on_demand="")[1]()

    assert calls(child) == ["generate"] * 4


TWO_WORKERS = {"vllm": {"tensor_parallel_size": 2}, "sglang": {"tp_size": 2}}
NCCL_OFF = {"NCCL_CUMEM_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
ALL_OFF = {
    "vllm": {**NCCL_OFF, "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"},
    "sglang": {**NCCL_OFF, "SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2": "0"},
}


@pytest.fixture
def ask(start):
    """Start an engine with two workers, unless `given` says otherwise, and ask what it shares."""

    def ask(program, given=(), version="", **more):
        package = program.split()[0]
        settings = json.dumps(TWO_WORKERS.get(package, {}) | dict(given))
        version = version or ("1.0.1" if package == "sglang" else "0.36.0")
        child, hooks = start(program, version, GIVEN=settings, **more)
        answer = hooks.agents.ask("sharing", timeout=10)[child.pid]
        added = set(hooks.engine.settings) if hooks.engine else set()
        return SimpleNamespace(answer=answer, added=added, shown=child.variable)

    return ask


def assert_unsafe(answer, cause):
    assert answer.startswith("unsafe ")
    found, fix = answer.split("; ")
    assert cause in found
    assert fix
    assert len(answer.encode()) < 900


@pytest.mark.parametrize(
    ("package", "given", "option"),
    [
        ("vllm", {}, "fuse_allreduce_rms=false"),
        ("vllm", {"enable_expert_parallel": True}, "--all2all-backend=allgather_reducescatter"),
        ("vllm", {"decode_context_parallel_size": 2}, "VLLM_USE_DIRECT_DCP_A2A=0"),
        (
            "vllm",
            {"tensor_parallel_size": 1, "pipeline_parallel_size": 2},
            "VLLM_PP_TRANSPORT=nccl",
        ),
        ("sglang", {}, "--enforce-disable-flashinfer-allreduce-fusion"),
        ("sglang", {"dcp_size": 2, "dcp_comm_backend": None}, "--dcp-comm-backend=a2a"),
        ("sglang", {"dcp_size": 2}, "SGLANG_ENABLE_DCP_PUSH_COMBINE=0"),
    ],
)
def test_stock_engine_with_several_workers_is_made_safe(ask, package, given, option):
    engine = ask(package, given, KNOWS="VLLM_PP_TRANSPORT VLLM_USE_DIRECT_DCP_A2A")

    assert engine.answer == "safe"
    assert {option, *(f"{name}=0" for name in ALL_OFF[package])} <= engine.added


@pytest.mark.parametrize("version", ["0.35.0", "0.36.0"])
def test_vllms_fused_all_reduce_is_turned_off_however_its_default_is_written(ask, version):
    engine = ask("vllm", version=version)

    assert (engine.answer, "fuse_allreduce_rms=false" in engine.added) == ("safe", True)


def test_newer_engine_vouches_only_for_one_worker(ask):
    assert ask("vllm", {"tensor_parallel_size": 1}, version="0.99.0").answer == "safe"
    assert ask("vllm", version="0.99.0").answer == ""


def test_vllm_is_not_given_a_variable_that_its_version_lacks(ask):
    engine = ask("vllm", {"pipeline_parallel_size": 2})

    assert engine.answer == "safe"
    assert "VLLM_PP_TRANSPORT=nccl" not in engine.added


@pytest.mark.parametrize(
    ("package", "given", "variables", "cause"),
    [
        ("vllm", {}, {"VLLM_ALLREDUCE_USE_SYMM_MEM": "1"}, "VLLM_ALLREDUCE_USE_SYMM_MEM=1"),
        ("vllm", {}, {"VLLM_USE_NCCL_SYMM_MEM": "1"}, "VLLM_USE_NCCL_SYMM_MEM=1"),
        ("vllm", {}, {"NCCL_CUMEM_ENABLE": "false"}, "NCCL_CUMEM_ENABLE=false"),
        ("vllm", {}, {"NCCL_NVLS_ENABLE": "2" * 2000}, "NCCL_NVLS_ENABLE=2"),
        ("vllm", {"all2all_backend": "deepep_v2"}, {}, "--all2all-backend=deepep_v2"),
        ("vllm", {"fuse_allreduce_rms": True}, {}, "fuse_allreduce_rms"),
        ("vllm", {"kv_transfer_config": {"key": "secret"}}, {}, "--kv-transfer-config shares"),
        ("vllm", {"model_share_config": {"export": True}}, {}, "--model-share-config"),
        ("vllm", {"aux_output_config": {"object_key_prefix": "a"}}, {}, "--aux-output-config"),
        ("sglang", {"enable_symm_mem": True}, {"NCCL_CUMEM_ENABLE": "1"}, "--enable-symm-mem"),
        ("sglang", {"moe_a2a_backend": "unheard_of"}, {}, "--moe-a2a-backend=unheard_of"),
        ("sglang", {"nnodes": 2}, {}, "--nnodes=2"),
        ("sglang", {}, {"SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2": "true"}, "_V2=true"),
    ],
)
def test_users_choice_to_export_is_named_and_left_working(ask, package, given, variables, cause):
    engine = ask(package, given, **variables)

    assert_unsafe(engine.answer, cause)
    assert not {f"{name}=0" for name in ALL_OFF[package]} & engine.added


def test_sglang_variable_may_be_turned_off_by_a_word(ask):
    assert ask("sglang", SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2="False").answer == "safe"


def test_what_sglang_turned_on_itself_counts(ask):
    engine = ask("sglang", {"enforce_disable_flashinfer_allreduce_fusion": None})

    assert_unsafe(engine.answer, "--flashinfer-allreduce-fusion-backend=auto")


@pytest.mark.parametrize("package", TWO_WORKERS)
def test_one_worker_is_safe_whatever_the_variables_say(ask, package):
    all_on = dict.fromkeys(ALL_OFF[package], "1")

    assert ask(package, dict.fromkeys(TWO_WORKERS[package], 1), **all_on).answer == "safe"


@pytest.mark.parametrize("package", TWO_WORKERS)
def test_worker_answers_from_its_own_variables(ask, package):
    worker, overwrite = f"{package} worker", "os.environ['NCCL_CUMEM_ENABLE'] = '1'"

    assert ask(worker, **ALL_OFF[package]).answer == "safe"
    assert_unsafe(ask(worker, then=overwrite, **ALL_OFF[package]).answer, "NCCL_CUMEM_ENABLE=1")
    assert_unsafe(ask(worker).answer, "NCCL_CUMEM_ENABLE is not set")


@pytest.mark.parametrize("program", ["helper", "bystander"])
def test_process_that_runs_no_engine_vouches_for_nothing(ask, program):
    assert ask(program).answer == ""


JOIN = "import torch; torch.distributed.ranks = 2"
EXPORT = """
from cuda.bindings import driver
try: driver.cuMemExportToShareableHandle()
except TypeError: pass"""
SEND = "import torch; shown = torch.UntypedStorage()._share_cuda_()"
OTHER_LOADER = """
import importlib.machinery as machinery
machinery.SourceFileLoader.__name__ = "Other"
import torch"""


@pytest.mark.parametrize(
    ("program", "more", "cause"),
    [
        ("helper", {"then": JOIN}, "did not see the settings"),
        ("vllm", {"first": JOIN}, "torch.distributed was set up before"),
        ("vllm", {"then": OTHER_LOADER}, "could not adjust torch"),
        (
            "sglang",
            {"then": "del server.server_args.tp_size, server.server_args.dp_size"},
            "could not read",
        ),
        ("sglang", {"then": "import mooncake.engine"}, "mooncake.engine"),
        ("sglang", {"then": EXPORT}, "__main__ called cuMemExportToShareableHandle"),
        ("helper", {"then": EXPORT}, "cuMemExportToShareableHandle"),
        ("vllm", {"then": SEND, "PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "expandable"),
    ],
)
def test_what_the_settings_do_not_show_is_unsafe(ask, program, more, cause):
    assert_unsafe(ask(program, **more).answer, cause)


@pytest.mark.parametrize("first", ["", "import torch"])
def test_model_that_exports_by_itself_is_named_and_still_works(ask, first):
    engine = ask("vllm", first=first, then="from vllm.models.new import handle as shown")

    assert_unsafe(engine.answer, "vllm.models.new called SymmetricMemory.rendezvous")
    assert engine.shown == "handle of mailbox"


def test_tensor_sent_by_legacy_ipc_is_safe(ask):
    engine = ask("vllm", then=SEND)

    assert (engine.answer, engine.shown) == ("safe", "handle")


VLLM_BUFFERS = """
from vllm.distributed.device_communicators import custom_all_reduce, flashinfer_all_reduce
shown = custom_all_reduce.torch_symm_mem, flashinfer_all_reduce._create_workspace("mnnvl")"""
SGLANG_BUFFER = """
from sglang.srt.distributed.device_communicators.triton_symm_mem_ag import MultimemAllGatherer
shown = MultimemAllGatherer(128, enabled=True).enabled"""


@pytest.mark.parametrize(
    ("package", "given", "variables", "shown"),
    [
        ("vllm", {}, {}, "(None, None)"),
        ("vllm", {}, {"VLLM_ALLREDUCE_USE_SYMM_MEM": "1"}, "('multicast', 'mnnvl')"),
        ("vllm", {"fuse_allreduce_rms": True}, ALL_OFF["vllm"], "(None, 'mnnvl')"),
        ("sglang", {}, {}, "False"),
        ("sglang", {"enable_symm_mem": True}, {}, "True"),
    ],
)
def test_buffers_that_have_no_setting_follow_the_others(ask, package, given, variables, shown):
    then = VLLM_BUFFERS if package == "vllm" else SGLANG_BUFFER

    assert ask(package, given, then=then, **variables).shown == shown


def test_engine_starts_when_its_settings_are_not_what_the_adapter_expects(ask):
    engine = ask("vllm", {"moe_backend": 7})

    assert engine.shown == "0"
    assert engine.answer.startswith("unsafe ")
