"""The engine adapters in a real Python, with packages that have only the engines' outlines.

integration/engines holds those outlines against the real ones.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shim import agents
from shim.hooks import Hooks
from warmpod import guest_files
from warmpod.errors import Refusal
from warmpod.host import Gpu
from warmpod.plan import Container, Folder, Plan, Pod

RECORDER = """
class Recorder:
    def __getattr__(self, name):
        async def call(*arguments, **named):
            if name != "is_sleeping":
                print(name, *arguments, *named.values(), flush=True)
            if name == os.environ.get("FAILS"):
                raise RuntimeError("busy")
        return call
"""
OUTLINES = {
    "vllm/engine/arg_utils": """
class EngineArgs:
    enable_sleep_mode, kv_transfer_config = False, None
    def create_engine_config(self):
        return self""",
    "vllm/platforms": """
class current_platform:
    is_sleep_mode_available = is_cumem_allocator_available = lambda: True""",
    "vllm/v1/engine/async_llm": f"import os\n{RECORDER}\nclass AsyncLLM(Recorder): pass",
    "sglang/srt/server_args": "def prepare_server_args(argv): return argv",
    "sglang/srt/managers/io_struct": (
        "ReleaseMemoryOccupationReqInput = ResumeMemoryOccupationReqInput = dict"
    ),
    "sglang/srt/managers/tokenizer_manager": (
        f"import os\nfrom . import io_struct\n{RECORDER}\n"
        "class TokenizerManager(Recorder): rid_to_state = {}"
    ),
    "torch_memory_saver": "",
}
SERVERS = {
    "vllm": """
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.async_llm import AsyncLLM
server = AsyncLLM()
server.model_config, server.engine_core = EngineArgs().create_engine_config(), None""",
    "sglang": """
from sglang.srt.server_args import prepare_server_args
from sglang.srt.managers.tokenizer_manager import TokenizerManager
server, _ = TokenizerManager(), prepare_server_args(sys.argv[1:])""",
    "bystander": "import importlib.util; assert importlib.util.find_spec('vllm')",
}
SERVE = """
async def serve():
    print(os.environ.get("NCCL_RAS_ENABLE"), flush=True)
    await asyncio.get_running_loop().run_in_executor(None, sys.stdin.read)
asyncio.run(serve())
"""


@pytest.fixture
def start(node, tmp_path, monkeypatch):
    folder, gpus = Folder(str(tmp_path)), (Gpu("GPU-0", 0, "H100"),)
    plan = Plan(settings=node, container=Container(id="", name="", pod=Pod("", "", ""), gpus=gpus))
    agents.prepare(folder, plan)
    monkeypatch.setattr(guest_files, "MOUNT", folder.guest)
    monkeypatch.chdir(tmp_path)
    children = []

    def start(package, version, *arguments, **variables):
        versions = {"vllm/_version": f"__version__ = version = '{version}'", "vllm/__init__": ""}
        versions |= {"sglang/version": f'__version__ = "{version}"', "sglang/__init__": ""}
        for name, text in (OUTLINES | versions).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(f"{name}.py").write_text(text)
        child = subprocess.Popen(
            [
                sys.executable,
                "-Bc",
                f"import asyncio, os, sys\n{SERVERS[package]}{SERVE}",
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
        return child, hooks

    yield start
    for child in children:
        child.kill()
        child.wait()


def calls(child):
    return child.communicate()[0].splitlines()


def test_vllm_drops_its_cache_for_the_capture_alone(start):
    child, hooks = start("vllm", "0.35.1", NCCL_IB_DISABLE="0")

    with hooks.prepared():
        assert hooks.engine.released == (child.pid,)

    assert child.variable == "0"
    assert {"--enable-sleep-mode", "NCCL_RAS_ENABLE=0"} < set(hooks.engine.settings)
    assert "NCCL_IB_DISABLE" not in str(hooks.engine)
    assert calls(child) == [
        "pause_generation wait False",
        "release_kv_cache_memory",
        "collective_rpc checkpoint_prepare",
        "collective_rpc checkpoint_restore",
        "wake_up ['kv_cache']",
    ]


def test_sglang_drops_its_cache_for_the_capture_alone(start):
    child, hooks = start("sglang", "0.5.10.post1")

    with hooks.prepared():
        assert "--enable-memory-saver" in hooks.engine.settings

    assert calls(child) == [
        f"{step}_memory_occupation {{'tags': ['kv_cache']}} None" for step in ("release", "resume")
    ]


@pytest.mark.parametrize(
    ("package", "version", "arguments", "variables"),
    [
        ("vllm", "0.35.0", ["--no-enable-sleep-mode"], {}),
        ("vllm", "0.35.0", [], {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ("sglang", "1.0.1", ["--disaggregation-mode=decode"], {}),
    ],
)
def test_users_own_choice_keeps_the_cache(start, package, version, arguments, variables):
    child, hooks = start(package, version, *arguments, **variables)

    with hooks.prepared():
        assert "--enable" not in str(hooks.engine)

    assert calls(child) == []


@pytest.mark.parametrize("version", ["0.30.0", "0.36.0", "dev"])
def test_unknown_version_is_left_as_it_is(start, version):
    child, hooks = start("vllm", version)

    with hooks.prepared():
        assert str(hooks.engine).startswith(f"vLLM {version} has no adapter")

    assert (child.variable, calls(child)) == ("None", [])


def test_program_that_only_looks_for_an_engine_is_left_as_it_is(start):
    child, hooks = start("bystander", "0.35.0")

    assert (child.variable, hooks.engine) == ("None", None)


def test_engine_that_cannot_release_its_cache_is_woken_again(start):
    child, hooks = start("vllm", "0.35.0", FAILS="release_kv_cache_memory")

    with pytest.raises(Refusal, match="release step failed: RuntimeError: busy"), hooks.prepared():
        pass

    assert calls(child)[-1] == "wake_up ['kv_cache']"


def test_engine_that_cannot_be_woken_is_killed(start):
    child, hooks = start("vllm", "0.35.0", FAILS="wake_up")

    with pytest.raises(Refusal, match="was killed"), hooks.prepared():
        pass

    assert child.wait(10) == -9
