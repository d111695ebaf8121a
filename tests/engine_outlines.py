"""Packages that have only the outlines of vLLM, SGLang and PyTorch.

integration/engines holds what the adapters use of them against the real ones.
"""

# Each call prints its name, and fails if the variable FAILS has that name.
CALLS = """
import enum, os
def noted(name, *arguments):
    print(name, *arguments, flush=True)
    if name == os.environ.get("FAILS"):
        raise (ValueError if "REFUSES" in os.environ else RuntimeError)("busy")
def recorded(name):
    async def call(self, *arguments, **named):
        noted(name, *arguments, *named.values())
    call.__name__ = name
    return call
State = enum.Enum("State", {name: name for name in ("running", "preparing", "prepared", "failed")})
class Model:
    # A test can put another in its place.
    def logprob(self, rank):
        return -1 - rank - os.path.exists(f"damaged-{rank}") / 1e6
    def release(self): pass
    def allocate(self): pass
"""
ASYNC_LLM = """
import copy, os
from types import SimpleNamespace as Part
from outline_calls import Model, State, noted, recorded
from vllm._version import version
from vllm.v1.engine.core import EngineCore
class AsyncLLM:
    model, tokenizer, busy, tasks = Model(), None, False, ("generate",)
    def __init__(self, config):
        self.model_config = self.vllm_config = config
        core = self.core = EngineCore(copy.copy(config))
        async def call_utility_async(name, *arguments):
            return getattr(core, name)(*arguments)
        self.engine_core = Part(call_utility_async=call_utility_async)
        self.output_processor = Part(has_unfinished_requests=lambda: self.busy)
    async def is_sleeping(self): return False
    async def get_supported_tasks(self): return self.tasks
    async def add_request(self):
        noted("add_request")
    async def generate(self, prompt, options, name, data_parallel_rank):
        noted("generate")
        assert options.temperature == 0 and options.skip_reading_prefix_cache
        assert prompt["cache_salt"] == name
        step = {7: Part(logprob=self.model.logprob(data_parallel_rank))}
        yield Part(outputs=[Part(token_ids=[7], logprobs=[step])])
    async def encode(self, prompt, options, name):
        noted("encode", options.task)
        class Tensor(list):
            flatten = tolist = __getitem__ = lambda self, *_: self
        yield Part(outputs=Part(data=Tensor([self.model.logprob(0)])))
    if "NO_CALLS" not in os.environ:
        pause_generation, collective_rpc = map(recorded, ("pause_generation", "collective_rpc"))
        release_kv_cache_memory, wake_up = map(recorded, ("release_kv_cache_memory", "wake_up"))
    if "NO_CALLS" not in os.environ and version >= "0.35":
        state, error = State.running, None
        async def checkpoint_prepare(self):
            if not self.core.vllm_config.model_config.enable_sleep_mode:
                return "Preparing for a checkpoint requires --enable-sleep-mode"
            noted("checkpoint_prepare")
            self.state = State.preparing
        async def checkpoint_state(self):
            before = self.state, self.error
            if self.state is State.preparing and "PREPARING_FAILS" in os.environ:
                self.state, self.error = State.failed, "no drain"
            elif self.state is State.preparing:
                self.model.release()
                self.state = State.prepared
            return before
        async def checkpoint_restore(self):
            noted("checkpoint_restore")
            assert self.state in (State.prepared, State.running), self.state
            if self.state is State.prepared:
                self.model.allocate()
            self.state = State.running
"""
TOKENIZER_MANAGER = """
from types import SimpleNamespace as Part
from outline_calls import Model, State, noted, recorded
from sglang.version import __version__
from . import io_struct
class TokenizerManager:
    model, tokenizer, is_pause, is_generation, rid_to_state = Model(), None, False, True, {}
    def __init__(self, server_args): self.server_args = server_args
    pause_generation = recorded("pause_generation")
    continue_generation = recorded("continue_generation")
    release_memory_occupation = recorded("release_memory_occupation")
    resume_memory_occupation = recorded("resume_memory_occupation")
    async def flush_cache(self, timeout_s):
        noted("flush_cache")
        return Part(success=True)
    async def generate_request(self, request, _):
        noted("generate")
        logprob = self.model.logprob(request.get("routed_dp_rank", 0))
        steps = {"output_top_logprobs": [[(logprob, 7, None)]]}
        yield {"output_ids": [7], "meta_info": steps, "embedding": [logprob]}
    if __version__ >= "1":
        state = State.running
        async def checkpoint_state(self):
            return Part(success=True, message="", state=self.state)
        async def checkpoint_prepare(self, mode):
            noted("checkpoint_prepare", mode)
            self.state = State.prepared
            return await self.checkpoint_state()
        async def checkpoint_restore(self):
            noted("checkpoint_restore")
            self.state = State.running
"""
OUTLINES = {
    "outline_calls": CALLS,
    "vllm/envs": """
import os
environment_variables = ["VLLM_ALLREDUCE_USE_SYMM_MEM", "VLLM_ALLREDUCE_USE_FLASHINFER"]
environment_variables += ["VLLM_USE_NCCL_SYMM_MEM", *os.environ.get("KNOWS", "").split()]""",
    "vllm/engine/arg_utils": """
import vllm.envs
from types import SimpleNamespace as Part
from vllm._version import version
class Unset:
    def __bool__(self): return False
class EngineArgs:
    enable_sleep_mode = enable_cumem_allocator = enable_expert_parallel = False
    tensor_parallel_size, data_parallel_size, all2all_backend = 1, 1, "auto"
    def __init__(self, fuse_allreduce_rms=Unset() if version >= "0.36" else None, **given):
        self.compilation_config = Part(pass_config=Part(fuse_allreduce_rms=fuse_allreduce_rms))
        vars(self).update(given)
    def create_engine_config(self):
        fuse, backend = self.compilation_config.pass_config.fuse_allreduce_rms, self.all2all_backend
        if backend == "auto" and self.enable_expert_parallel:
            backend = "flashinfer_nvlink_one_sided"
        sizes = {name: getattr(self, name) for name in dir(self) if name.endswith("_size")}
        return Part(
            enable_sleep_mode=self.enable_sleep_mode,
            enable_cumem_allocator=self.enable_cumem_allocator,
            is_encoder_decoder=False,
            max_logprobs=20,
            **{name: getattr(self, name, None) for name in CONNECTORS},
            parallel_config=Part(all2all_backend=backend, local_engines_only=False, **sizes),
            compilation_config=Part(pass_config=Part(fuse_allreduce_rms=fuse is not False)),
        )
CONNECTORS = ("kv_transfer_config", "model_share_config", "aux_output_config")""",
    "vllm/sampling_params": "from types import SimpleNamespace as SamplingParams",
    "vllm/pooling_params": "from types import SimpleNamespace as PoolingParams",
    "vllm/v1/engine/core": """
from types import SimpleNamespace as Part
class EngineCore:
    def __init__(self, config): self.vllm_config = Part(model_config=config)""",
    "vllm/platforms": """
class current_platform:
    is_sleep_mode_available = is_cumem_allocator_available = lambda: True""",
    "vllm/v1/engine/async_llm": ASYNC_LLM,
    "vllm/v1/worker/worker_base": """
import vllm.envs
class WorkerBase:
    def __init__(self, vllm_config): self.vllm_config = vllm_config""",
    "vllm/distributed/device_communicators/custom_all_reduce": "torch_symm_mem = 'multicast'",
    "vllm/distributed/device_communicators/flashinfer_all_reduce": (
        "def _create_workspace(backend): return backend"
    ),
    "sglang/srt/server_args": """
import json, os
from types import SimpleNamespace
class ServerArgs(SimpleNamespace):
    @classmethod
    def from_cli_args(cls, args):
        decided = {}
        if not getattr(args, "enforce_disable_flashinfer_allreduce_fusion", False):
            decided["flashinfer_allreduce_fusion_backend"] = "auto"
        return cls(**vars(args), _resolved_overrides=[("model", decided)])
def prepare_server_args(argv):
    given = {"tp_size": 1, "enforce_disable_flashinfer_allreduce_fusion": False}
    given.update(dp_size=1, speculative_algorithm=None)
    given.update(json.loads(os.environ.get("GIVEN", "{}")))
    return ServerArgs.from_cli_args(SimpleNamespace(**given))""",
    "sglang/srt/managers/io_struct": """
ReleaseMemoryOccupationReqInput = ResumeMemoryOccupationReqInput = dict
PauseGenerationReqInput = ContinueGenerationReqInput = dict
GenerateReqInput = EmbeddingReqInput = dict""",
    "sglang/srt/managers/tokenizer_manager": TOKENIZER_MANAGER,
    "sglang/srt/managers/scheduler": """
class Scheduler:
    def __init__(self, server_args): self.server_args = server_args""",
    "sglang/srt/distributed/device_communicators/triton_symm_mem_ag": """
class MultimemAllGatherer:
    def __init__(self, max_tokens, *, enabled=True): self.enabled = enabled""",
    "torch_memory_saver": "",
    "torch/__init__": """
from . import distributed
class _C:
    class _distributed_c10d:
        class _SymmetricMemory:
            empty_strided_p2p = rendezvous = staticmethod(lambda tensor: f"handle of {tensor}")
class UntypedStorage:
    def _share_cuda_(self): return "handle" """,
    "torch/distributed/__init__": """
ranks = 0
is_initialized, get_world_size = lambda: ranks > 0, lambda: ranks""",
    "torch/distributed/_symmetric_memory": """
import torch
def rendezvous(tensor): return torch._C._distributed_c10d._SymmetricMemory.rendezvous(tensor)""",
    "vllm/models/new": """
from torch.distributed import _symmetric_memory
handle = _symmetric_memory.rendezvous("mailbox")""",
    "mooncake/engine": "",
}


def write_outlines(folder, version):
    versions = {"vllm/_version": f"__version__ = version = '{version}'", "vllm/__init__": ""}
    versions |= {"sglang/version": f'__version__ = "{version}"', "sglang/__init__": ""}
    for name, text in (OUTLINES | versions).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(text)
