"""Start the workload's server, ask it for logits, and compare its answers."""

import http.client
import json
import os
import threading
import time
from contextlib import closing

from integration.gpu_kit.steps import Failure, Missing
from warmpod.linux import processes, procfs, syscalls

_INHERITED = ("LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "PYTHONUSERBASE", "FAKE_CUINIT_MS")
# Not the one that the server tries while it starts.
_PROMPT = 7
# The workload's parts that it can do without, if they keep it from being captured.
PARTS = ["front-driver", "nccl"]
# What warmpod's adapter sets for vLLM.
ADAPTERS_VARIABLES = {
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


def command(run, workload, model, *arguments):
    """The two folders are as the server sees them."""
    device = "cpu" if run.is_rehearsal else "cuda"
    parts = ",".join(run.machine["parts"])
    words = [run.machine["python"], workload / "server.py", model, device, parts, *arguments]
    return list(map(str, words))


def serving(run, workload, model, port):
    if not (name := run.machine.get("model")):
        raise Missing("no model was made")
    return command(run, workload, model, "serve", name, port)


def variables(run, workload):
    found = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    if libcuda := run.machine.get("libcuda"):
        folders = (found["LD_LIBRARY_PATH"], os.path.dirname(libcuda))
        found["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    if run.machine.get("compiles_bytecode"):
        found["PYTHONPYCACHEPREFIX"] = str(workload / "bytecode")
    # With the machine's other GPUs in view, device 0 is then the first that NVML lists.
    found["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if run.is_rehearsal:
        found["TRITON_INTERPRET"] = "1"
    return found | {
        **ADAPTERS_VARIABLES,
        # A run has no other network interface.
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "HOME": os.environ["HOME"],
        "TMPDIR": os.environ["TMPDIR"],
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def output_pipe():
    """The end to write to. CRIU can give a restored process a new pipe, but not a longer file."""
    ours, theirs = os.pipe()

    def copy():
        with syscalls.closing(ours):
            while data := os.read(ours, 1 << 16):
                os.write(2, data)

    threading.Thread(target=copy, daemon=True).start()
    return theirs


def ask(pid, port, path=f"/logits/{_PROMPT}"):
    """Waits until it listens."""
    while True:
        if not procfs.is_alive(pid):
            raise Failure("the server has exited; its output is in the log")
        try:
            return _get(pid, port, path)
        except ConnectionRefusedError:
            time.sleep(0.01)


def _get(pid, port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
        if os.path.samefile(network := processes.namespace(pid, "net"), "/proc/self/ns/net"):
            client.connect()
        else:
            with syscalls.inside("net", network):
                client.connect()
        client.request("GET", path)
        return json.load(client.getresponse())


def require_sound(answer):
    if answer["first_prompt_now"] != answer["first_prompt_at_start"]:
        raise Failure(f"its logits have changed since it started: {answer}")
    if answer["logits"] == answer["first_prompt_now"]:
        raise Failure(f"its logits do not depend on the prompt: {answer}")


def require_same(donor, other):
    require_sound(other)
    if other["token"] != donor["token"]:
        raise Failure("it is a new process, and not a copy of the donor")
    if other["logits"] != donor["logits"]:
        raise Failure(f"its logits are {other['logits']}, and the donor's {donor['logits']}")


def cold_phases(answer, clock):
    """The server's own times are on the same clock as ours."""
    for name, moment in answer["moments"].items():
        clock(name, moment)
    clock("first answer")
    return clock.phases
