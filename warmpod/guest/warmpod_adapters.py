"""Adapters that make vLLM and SGLang fit for a capture.

An adapter calls the engine's own objects, in the engine's own process, so no admin route has to be
served. docs/engines.md names the versions.
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from warmpod.guest.warmpod_sharing import (
        Option,
        Recipe,
        Settings,
        Variable,
        has_expandable_segments,
    )
else:
    from warmpod_sharing import Option, Recipe, Variable, has_expandable_segments

# Xet keeps threads and connections to the hub after a download.
_ALWAYS = {"HF_HUB_DISABLE_XET": "1"}
# Each of these holds something that CRIU cannot save, or takes a pause for a hang.
_WITH_GPUS = {"NCCL_RAS_ENABLE": "0", "NCCL_IB_DISABLE": "1", "TORCH_NCCL_ENABLE_MONITORING": "0"}
# NCCL exports its buffers on the GPU and in RAM, and multicasts over NVSwitch.
_NCCL = ("NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_NVLS_ENABLE")
_ONE_NODE = Option("nnodes", 1, fix="run the engine on one node")
_KV_CACHE = ["kv_cache"]


class Adapter:
    name = ""
    oldest = newest = (0, 0)
    variables: dict[str, str] = {}  # noqa: RUF012
    recipe: Recipe
    # The class of the object that serves.
    server_module = server_class = ""
    # Settings with which the engine tells other pods its address.
    advertising: tuple[Option, ...]

    def __init__(self, has_gpus: bool) -> None:
        self.has_gpus = has_gpus
        self.changes: list[str] = []
        # Those that this process runs with. A helper process imports the engine, and has none.
        self.settings: Settings | None = None

    def set_variables(self) -> None:
        self._set({**_ALWAYS, **self.variables, **(_WITH_GPUS if self.has_gpus else {})})

    def _set(self, variables: dict[str, str]) -> None:
        for name, value in variables.items():
            if name not in os.environ:
                os.environ[name] = value
                self.changes.append(f"{name}={value}")

    def has_peers_outside(self, settings: Settings) -> bool:
        return any(problem for option in self.advertising for problem in option.problems(settings))

    def may_remap_memory(self) -> bool:
        """Both engines free the cache by way of an allocator that refuses this option."""
        return self.has_gpus and not has_expandable_segments()

    def turn_off_exports(self, arguments: Any) -> None:
        """Runs in the process that reads the command line. Its workers inherit the variables."""
        if not self.has_gpus:
            return
        settings = self.read(arguments)
        if not self.recipe.has_several_workers(settings):
            self._set(dict.fromkeys(_NCCL, "0"))
        # What the user turned on rules out a capture, and may not start without the rest.
        elif not any(self.recipe.choices(settings)):
            self._set(self.recipe.missing(settings))
            self.turn_off_options(arguments)

    def keep_settings(self, kind: Any, attribute: str) -> None:
        """Take this process's settings from the objects of that class."""
        initialise = kind.__init__

        @functools.wraps(initialise)
        def keeping(instance: Any, *arguments: Any, **named: Any) -> None:
            initialise(instance, *arguments, **named)
            if hasattr(instance, attribute):
                self.settings = self.read(getattr(instance, attribute))

        kind.__init__ = keeping

    def adjustments(self) -> dict[str, Callable[[Any], None]]:
        """What to do once each module is imported, by its name."""
        raise NotImplementedError

    def read(self, source: Any) -> Settings:
        """From the engine's parsed command line, or from the settings that it made of that."""
        raise NotImplementedError

    def turn_off_options(self, arguments: Any) -> None:
        raise NotImplementedError

    async def can_release(self, server: Any) -> bool:
        raise NotImplementedError

    async def release(self, server: Any) -> None:
        raise NotImplementedError

    async def bring_back(self, server: Any) -> None:
        raise NotImplementedError


def _is_known_to_vllm(name: str) -> bool:
    # It can be told to refuse a variable that it does not know.
    return not name.startswith("VLLM_") or name in sys.modules["vllm.envs"].environment_variables


_CONTEXT_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size")
_PLAIN_ALL2ALL = "allgather_reducescatter"


class Vllm(Adapter):
    name = "vLLM"
    # Before 0.31 the cache can be dropped only by copying the weights into pinned RAM as well.
    oldest, newest = (0, 31), (0, 35)
    # A forked worker would keep its parent's device files open.
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # noqa: RUF012
    server_module, server_class = "vllm.v1.engine.async_llm", "AsyncLLM"
    advertising = (_ONE_NODE, Option("kv_transfer_config"), Option("ec_transfer_config"))
    recipe = Recipe(
        sizes=(
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "data_parallel_size",
            "prefill_context_parallel_size",
        ),
        variables=(
            *map(Variable, _NCCL),
            Variable("VLLM_ALLREDUCE_USE_SYMM_MEM"),
            Variable("VLLM_ALLREDUCE_USE_FLASHINFER"),
            Variable("VLLM_PP_TRANSPORT", "nccl", sizes=("pipeline_parallel_size",)),
            Variable("VLLM_USE_DIRECT_DCP_A2A", sizes=_CONTEXT_SIZES),
            Variable("VLLM_USE_DIRECT_DCP_Q_GATHER", sizes=_CONTEXT_SIZES),
            Variable("VLLM_USE_DIRECT_DCP_KV_GATHER", sizes=_CONTEXT_SIZES),
            Variable("VLLM_USE_NCCL_SYMM_MEM", is_opt_in=True),
            Variable("VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC", is_opt_in=True),
        ),
        options=(
            _ONE_NODE,
            Option("kv_transfer_config"),
            Option("ec_transfer_config"),
            Option("weight_transfer_config"),
            Option("enable_elastic_ep"),
            Option("monokernel"),
            Option(
                "decode_backend",
                label="decode_backend",
                is_harmless=lambda name: name != "latency_specialized",
            ),
            Option("load_format", is_harmless=lambda name: name != "ipc_cache"),
            Option("moe_backend", is_harmless=lambda name: not ("mega" in name or "_ep" in name)),
            Option("fuse_gemm_comms", label="the pass fuse_gemm_comms"),
        ),
        automatic=(
            # vLLM takes the last three for the first.
            Option(
                "all2all_backend",
                *(_PLAIN_ALL2ALL, "naive", "pplx", "auto"),
                fix=f"use {_PLAIN_ALL2ALL}",
            ),
            Option(
                "communicator",
                *("torch_nccl", "torch_gloo", "pynccl"),
                label="the EPLB communicator",
                fix="use torch_gloo",
            ),
            Option(
                "fuse_allreduce_rms",
                label="the pass fuse_allreduce_rms",
                fix="set it to false in --compilation-config",
            ),
        ),
        is_known=_is_known_to_vllm,
    )
    _PARTS = (
        "",
        "parallel_config",
        "kernel_config",
        "load_config",
        "additional_config",
        "eplb_config",
        "parallel_config.eplb_config",
        "compilation_config.pass_config",
    )
    _is_prepared = False

    def adjustments(self) -> dict[str, Callable[[Any], None]]:
        communicators = "vllm.distributed.device_communicators"
        return {
            "vllm.engine.arg_utils": self._adjust_arguments,
            "vllm.v1.worker.worker_base": lambda m: self.keep_settings(m.WorkerBase, "vllm_config"),
            f"{communicators}.custom_all_reduce": self._keep_to_legacy_ipc,
            f"{communicators}.flashinfer_all_reduce": self._withhold_workspace,
        }

    def read(self, source: Any) -> Settings:
        def values(name: str) -> list[Any]:
            paths = (f"{part}.{name}".lstrip(".").split(".") for part in self._PARTS)
            found = (functools.reduce(_member, path, source) for path in paths)
            return [value for value in found if value is not None]

        return values

    def _adjust_arguments(self, module: Any) -> None:
        create = module.EngineArgs.create_engine_config

        @functools.wraps(create)
        def create_engine_config(arguments: Any, *more: Any, **named: Any) -> Any:
            quietly(self.turn_off_exports, arguments)
            quietly(self._turn_on_sleep_mode, arguments)
            config = create(arguments, *more, **named)
            self.settings = self.read(config)
            return config

        module.EngineArgs.create_engine_config = create_engine_config

    def _turn_on_sleep_mode(self, arguments: Any) -> None:
        if self._wants_sleep_mode(arguments):
            arguments.enable_sleep_mode = True
            self.changes.append("--enable-sleep-mode")

    def _wants_sleep_mode(self, arguments: Any) -> bool:
        is_chosen = any(word.replace("_", "-") == "--no-enable-sleep-mode" for word in sys.argv)
        if is_chosen or arguments.enable_sleep_mode or arguments.kv_transfer_config:
            return False
        platform = __import__("vllm.platforms").platforms.current_platform
        return bool(
            self.may_remap_memory()
            and platform.is_sleep_mode_available()
            and platform.is_cumem_allocator_available()
        )

    def turn_off_options(self, arguments: Any) -> None:
        # On Hopper and Blackwell this pass is on by default, whatever the variables say.
        passes = arguments.compilation_config.pass_config
        if passes.fuse_allreduce_rms is None:
            passes.fuse_allreduce_rms = False
            self.changes.append("fuse_allreduce_rms=false")
        # On Blackwell, "auto" is FlashInfer's one-sided NVLink backend.
        if arguments.enable_expert_parallel and arguments.all2all_backend == "auto":
            arguments.all2all_backend = _PLAIN_ALL2ALL
            self.changes.append(f"--all2all-backend={_PLAIN_ALL2ALL}")

    def _keep_to_legacy_ipc(self, module: Any) -> None:
        """The custom all-reduce adds a multicast buffer, unless PyTorch has no such module."""
        if self.has_gpus and os.environ.get("VLLM_ALLREDUCE_USE_SYMM_MEM") == "0":
            module.torch_symm_mem = None

    def _withhold_workspace(self, module: Any) -> None:
        """Some models ask for FlashInfer's workspace without reading its variable."""
        create = module._create_workspace

        @functools.wraps(create)
        def create_workspace(*arguments: Any, **named: Any) -> Any:
            is_off = os.environ.get("VLLM_ALLREDUCE_USE_FLASHINFER") == "0"
            is_fused = self.settings is None or any(self.settings("fuse_allreduce_rms"))
            # None is also the answer on a machine without NVSwitch, so callers fall back.
            return None if is_off and not is_fused else create(*arguments, **named)

        module._create_workspace = create_workspace

    async def can_release(self, server: Any) -> bool:
        # Several API servers share the engines, and the first acts for all.
        is_first = getattr(server.engine_core, "client_index", 0) == 0
        is_able = server.model_config.enable_sleep_mode
        return bool(is_first and is_able and not await server.is_sleeping())

    async def release(self, server: Any) -> None:
        await server.pause_generation(mode="wait", clear_cache=False)
        await server.release_kv_cache_memory()
        self._is_prepared = True
        await server.collective_rpc("checkpoint_prepare")

    async def bring_back(self, server: Any) -> None:
        if self._is_prepared:
            await server.collective_rpc("checkpoint_restore")
            self._is_prepared = False
        await server.wake_up(_KV_CACHE)


class Sglang(Adapter):
    name = "SGLang"
    oldest, newest = (0, 5), (1, 0)
    server_module, server_class = "sglang.srt.managers.tokenizer_manager", "TokenizerManager"
    advertising = (_ONE_NODE, Option("disaggregation_mode", "null"))
    recipe = Recipe(
        # The long names are those of the parsed command line in 0.5.10.
        sizes=(
            *("tp_size", "pp_size", "dp_size", "attn_dp_size"),
            *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
        ),
        variables=(
            *map(Variable, _NCCL),
            Variable("SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2"),
            Variable("SGLANG_ENABLE_DCP_PUSH_COMBINE", sizes=("dcp_size",)),
            Variable("SGLANG_USE_JIT_ALL_REDUCE", is_opt_in=True),
            Variable("SGLANG_ENABLE_PCIE_IPC_ALLREDUCE", is_opt_in=True),
        ),
        options=(
            _ONE_NODE,
            Option("enable_symm_mem"),
            Option("enable_nccl_nvls"),
            Option("enable_torch_symm_mem"),
            Option("enable_mscclpp"),
            Option("moe_a2a_backend", "none", fix="use none"),
            Option("speculative_moe_a2a_backend", "none", fix="use none"),
            Option("elastic_ep_backend"),
            Option("disaggregation_mode", "null"),
            Option("hicache_storage_backend", "file"),
            Option("enable_unified_cache_external_linker"),
            Option("mm_feature_transport", "cpu", "cuda_ipc", fix="use cpu"),
            Option("weight_cache_mode", "off"),
            Option("dwdp_size", 1),
        ),
        automatic=(
            Option("dcp_comm_backend", "ag_rs", "a2a", fix="use a2a"),
            *(
                Option(name, fix="use --enforce-disable-flashinfer-allreduce-fusion")
                for name in (
                    "enable_flashinfer_allreduce_fusion",
                    "flashinfer_allreduce_fusion_backend",
                )
            ),
        ),
        libraries=("mooncake.engine", "mooncake.engram", "nixl._api"),
    )
    _SAVER = "--enable-memory-saver"
    # A config file may say anything, and the others move the cache or the weights themselves.
    _AT_ODDS = ("--config", "--disaggregation-mode", "--remote-instance", "--no-enable-memory")
    _has_saver = _is_released = False

    def adjustments(self) -> dict[str, Callable[[Any], None]]:
        managers = "sglang.srt.managers"
        return {
            "sglang.srt.server_args": self._adjust_arguments,
            f"{managers}.scheduler": lambda m: self.keep_settings(m.Scheduler, "server_args"),
            self.server_module: lambda m: self.keep_settings(m.TokenizerManager, "server_args"),
            "sglang.srt.distributed.device_communicators.triton_symm_mem_ag": self._gather_by_nccl,
        }

    def read(self, source: Any) -> Settings:
        def values(name: str) -> list[Any]:
            # Newer versions keep what the user gave, and list their own decisions beside it.
            for _, decided in reversed(getattr(source, "_resolved_overrides", None) or ()):
                if name in decided:
                    return [decided[name]]
            return [getattr(source, name)] if hasattr(source, name) else []

        return values

    def _adjust_arguments(self, module: Any) -> None:
        prepare, create = module.prepare_server_args, module.ServerArgs.from_cli_args.__func__

        @functools.wraps(prepare)
        def prepare_server_args(argv: list[str]) -> Any:
            if self._SAVER not in argv and self._wants_saver(argv):
                argv = [*argv, self._SAVER]
                self.changes.append(self._SAVER)
            self._has_saver = self._SAVER in argv
            return prepare(argv)

        # By now a config file has been merged in, and short forms of options are spelled out.
        @functools.wraps(create)
        def from_cli_args(kind: type, args: Any, *more: Any, **named: Any) -> Any:
            quietly(self.turn_off_exports, args)
            return create(kind, args, *more, **named)

        module.prepare_server_args = prepare_server_args
        module.ServerArgs.from_cli_args = classmethod(from_cli_args)

    def _wants_saver(self, argv: list[str]) -> bool:
        is_installed = __import__("importlib.util").util.find_spec("torch_memory_saver")
        is_at_odds = any(word.startswith(self._AT_ODDS) for word in argv)
        return bool(is_installed and not is_at_odds and self.may_remap_memory())

    def turn_off_options(self, arguments: Any) -> None:
        # SGLang turns the fusion on for some models.
        if getattr(arguments, "enforce_disable_flashinfer_allreduce_fusion", None) is False:
            arguments.enforce_disable_flashinfer_allreduce_fusion = True
            self.changes.append("--enforce-disable-flashinfer-allreduce-fusion")
        # On Blackwell it would choose FlashInfer's, and elsewhere this one.
        if getattr(arguments, "dcp_size", 1) > 1 and not getattr(arguments, "dcp_comm_backend", 1):
            arguments.dcp_comm_backend = "a2a"
            self.changes.append("--dcp-comm-backend=a2a")

    def _gather_by_nccl(self, module: Any) -> None:
        """Every model gathers its logits through a multicast buffer, and no setting stops it."""
        if not (self.has_gpus and Variable("SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2").is_off()):
            return
        initialise = module.MultimemAllGatherer.__init__

        @functools.wraps(initialise)
        def disabled(*arguments: Any, **named: Any) -> None:
            initialise(*arguments, **{**named, "enabled": False})

        module.MultimemAllGatherer.__init__ = disabled

    async def can_release(self, server: Any) -> bool:
        return self._has_saver

    async def release(self, server: Any) -> None:
        # Its health check is a request, and a scheduler that has one fails on the release.
        while server.rid_to_state:
            await sys.modules["asyncio"].sleep(0.05)
        # Only now, because a request that the pause holds back is in that table too.
        await server.pause_generation(self._messages().PauseGenerationReqInput())
        self._is_released = True
        request = self._messages().ReleaseMemoryOccupationReqInput(tags=_KV_CACHE)
        await server.release_memory_occupation(request, None)

    async def bring_back(self, server: Any) -> None:
        # A scheduler dies if it is asked to resume what it was never asked to release.
        if self._is_released:
            request = self._messages().ResumeMemoryOccupationReqInput(tags=_KV_CACHE)
            await server.resume_memory_occupation(request, None)
            self._is_released = False
        await server.continue_generation(self._messages().ContinueGenerationReqInput())

    def _messages(self) -> Any:
        return sys.modules["sglang.srt.managers.io_struct"]


ADAPTERS: dict[str, type[Adapter]] = {"vllm": Vllm, "sglang": Sglang}


def _member(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)


def quietly(step: Callable[..., None], *arguments: Any) -> bool:
    """Whether the step succeeded."""
    try:
        step(*arguments)
    except Exception as error:  # noqa: BLE001 - the engine must start, with or without us
        print(f"warmpod: the engine adapter failed: {error!r}", file=sys.stderr)
        return False
    return True
