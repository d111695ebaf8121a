"""The adapter for vLLM."""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from warmpod.guest import warmpod_adapters as adapters
    from warmpod.guest.warmpod_sharing import Option, Recipe, Settings, Variable
else:
    import warmpod_adapters as adapters
    from warmpod_sharing import Option, Recipe, Variable


def _is_known_to_vllm(name: str) -> bool:
    # It can be told to refuse a variable that it does not know.
    return not name.startswith("VLLM_") or name in sys.modules["vllm.envs"].environment_variables


_CONTEXT_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size")
_PLAIN_ALL2ALL = "allgather_reducescatter"
_SHARED_MODEL = Option("model_share_config")
_SPECIALIZED_DECODE = (
    Option("monokernel"),
    Option(
        "decode_backend",
        label="decode_backend",
        is_harmless=lambda name: name != "latency_specialized",
    ),
)
# vLLM refuses each of these beside sleep mode, so its cache is not known to survive a release.
_KEEPING_THE_CACHE = (Option("kv_transfer_config"), _SHARED_MODEL, *_SPECIALIZED_DECODE)
_ALLOCATOR_OFF = {"enable_cumem_allocator": False}
_REFUSALS = ("--no-enable-sleep-mode", "--no-enable-cumem-allocator")
# The name of a method that the adapter adds to the engine core.
_SET_SLEEP_MODE = "warmpod_set_sleep_mode"


class Vllm(adapters.Adapter):
    name = "vLLM"
    # Before 0.31 the cache can be dropped only by copying the weights into pinned RAM as well.
    oldest, newest = (0, 31), (0, 36)
    # A forked worker would keep its parent's device files open.
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # noqa: RUF012
    server_module, server_class = "vllm.v1.engine.async_llm", "AsyncLLM"
    release_calls = ("pause_generation", "release_kv_cache_memory", "collective_rpc", "wake_up")
    advertising = (
        adapters.ONE_NODE,
        Option("kv_transfer_config"),
        Option("ec_transfer_config"),
        _SHARED_MODEL,
    )
    recipe = Recipe(
        sizes=(
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "data_parallel_size",
            "prefill_context_parallel_size",
        ),
        variables=(
            *map(Variable, adapters.NCCL),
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
            adapters.ONE_NODE,
            Option("kv_transfer_config"),
            Option("ec_transfer_config"),
            Option("weight_transfer_config"),
            Option("enable_elastic_ep"),
            *_SPECIALIZED_DECODE,
            _SHARED_MODEL,
            Option("object_key_prefix", label="the object store of --aux-output-config"),
            Option(
                "load_format", is_harmless=lambda name: name not in ("ipc_cache", "model_share")
            ),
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
        "aux_output_config",
        "eplb_config",
        "parallel_config.eplb_config",
        "compilation_config.pass_config",
    )
    _has_added_allocator = _is_prepared = False

    def adjustments(self) -> dict[str, Callable[[Any], None]]:
        communicators = "vllm.distributed.device_communicators"
        return {
            "vllm.engine.arg_utils": self._adjust_arguments,
            self.server_module: self._hide_allocator,
            "vllm.v1.engine.core": self._add_sleep_mode_switch,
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
            adapters.quietly(self.turn_off_exports, arguments)
            adapters.quietly(self._turn_on_allocator, arguments)
            config = create(arguments, *more, **named)
            self.settings = self.read(config)
            return config

        module.EngineArgs.create_engine_config = create_engine_config

    def _turn_on_allocator(self, arguments: Any) -> None:
        """Not sleep mode, which turns it on too: that adds routes which --api-key leaves open."""
        if self._wants_allocator(arguments):
            arguments.enable_cumem_allocator = self._has_added_allocator = True
            self.changes.append("--enable-cumem-allocator")

    def _wants_allocator(self, arguments: Any) -> bool:
        if arguments.enable_sleep_mode or arguments.enable_cumem_allocator:
            return False
        if any(word.replace("_", "-") in _REFUSALS for word in sys.argv):
            return False
        settings = self.read(arguments)
        if any(any(option.problems(settings)) for option in _KEEPING_THE_CACHE):
            return False
        platform = __import__("vllm.platforms").platforms.current_platform
        return bool(
            self.may_remap_memory()
            and platform.is_sleep_mode_available()
            and platform.is_cumem_allocator_available()
        )

    def _hide_allocator(self, module: Any) -> None:
        """The server chooses its routes by these settings, once the engines have their own copy.

        So whatever a later release makes of the option, it sees only what the user gave.
        """
        initialise = module.AsyncLLM.__init__

        @functools.wraps(initialise)
        def hiding(server: Any, *arguments: Any, **named: Any) -> None:
            initialise(server, *arguments, **named)
            if self._has_added_allocator:
                adapters.quietly(lambda: vars(server.model_config).update(_ALLOCATOR_OFF))

        module.AsyncLLM.__init__ = hiding

    def _add_sleep_mode_switch(self, module: Any) -> None:
        def set_sleep_mode(core: Any, is_on: Any) -> None:
            core.vllm_config.model_config.enable_sleep_mode = is_on

        setattr(module.EngineCore, _SET_SLEEP_MODE, set_sleep_mode)

    def turn_off_options(self, arguments: Any) -> None:
        # On Hopper and Blackwell this pass is on by default, whatever the variables say.
        passes = arguments.compilation_config.pass_config
        # Unless the user has chosen, it is None, or from 0.36 an object that stands for a default.
        if not isinstance(passes.fuse_allreduce_rms, bool):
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

    def own_loop(self, server: Any) -> Any:
        task = getattr(server, "output_handler", None)
        return task.get_loop() if task else None

    def is_busy(self, server: Any) -> bool:
        return bool(server.output_processor.has_unfinished_requests())

    def route_through(self, server: Any, entrance: adapters.Entrance) -> None:
        add_request = server.add_request

        async def waiting(*arguments: Any, **named: Any) -> Any:
            async with entrance:
                return await add_request(*arguments, **named)

        server.add_request = waiting

    async def ask(self, server: Any, prompt: list[int], has_served: bool) -> list[Any]:
        if not _is_first(server):
            return []
        if await server.is_sleeping():
            raise adapters.Declined("it was asleep")
        tasks = await server.get_supported_tasks()
        if "generate" in tasks and not server.model_config.is_encoder_decoder:
            parallel = server.vllm_config.parallel_config
            is_local = parallel.local_engines_only
            ranks = parallel.data_parallel_size_local if is_local else parallel.data_parallel_size
            requests = (self._generate(server, prompt, rank) for rank in range(ranks))
            return list(await sys.modules["asyncio"].gather(*requests))
        for task in ("embed", "classify", "token_embed", "token_classify"):
            if task in tasks:
                return [await self._pool(server, prompt, task)]
        raise adapters.Declined("its model does not take a prompt of text alone")

    async def _generate(self, server: Any, prompt: list[int], rank: int) -> dict[str, Any]:
        # -1 allows any number. With 0, vLLM still gives that of the chosen token.
        allowed = server.model_config.max_logprobs
        options = __import__("vllm.sampling_params").sampling_params.SamplingParams(
            temperature=0,
            max_tokens=adapters.TOKENS,
            ignore_eos=True,
            detokenize=False,
            logprobs=adapters.TOP_TOKENS if allowed < 0 else min(allowed, adapters.TOP_TOKENS),
            skip_reading_prefix_cache=True,
        )
        name = adapters.new_name()
        results = server.generate(_input(prompt, name), options, name, data_parallel_rank=rank)
        (output,) = (await adapters.last_of(results)).outputs
        logprobs = [entry.logprob for step in output.logprobs for entry in step.values()]
        return {"tokens": list(output.token_ids), "logprobs": logprobs}

    async def _pool(self, server: Any, prompt: list[int], task: str) -> dict[str, Any]:
        kind = __import__("vllm.pooling_params").pooling_params.PoolingParams
        options = kind(task=task, skip_reading_prefix_cache=True)
        name = adapters.new_name()
        result = await adapters.last_of(server.encode(_input(prompt, name), options, name))
        return {"embedding": result.outputs.data.flatten()[-adapters.NUMBERS :].tolist()}

    async def checkpoint_state(self, server: Any) -> tuple[str, str]:
        state, error = await server.checkpoint_state()
        return getattr(state, "value", state), error or ""

    async def can_release(self, server: Any) -> bool:
        chosen = ("enable_sleep_mode", "enable_cumem_allocator")
        is_chosen = any(getattr(server.model_config, name, False) for name in chosen)
        is_able = self._has_added_allocator or is_chosen
        return bool(is_able and _is_first(server) and not await server.is_sleeping())

    async def release(self, server: Any) -> None:
        if self.has_checkpoint_calls(server):
            await self._prepare_checkpoint(server)
            return
        # Before 0.35, its `checkpoint_prepare` reaches only the workers, and keeps the cache.
        await server.pause_generation(mode="wait", clear_cache=False)
        await server.release_kv_cache_memory()
        self._is_prepared = True
        await server.collective_rpc("checkpoint_prepare")

    async def _prepare_checkpoint(self, server: Any) -> None:
        refusal = await server.checkpoint_prepare()
        # The engine asks for sleep mode, and then uses nothing of it but the allocator.
        if refusal and not server.model_config.enable_sleep_mode:
            await server.engine_core.call_utility_async(_SET_SLEEP_MODE, True)
            try:
                refusal = await server.checkpoint_prepare()
            finally:
                await server.engine_core.call_utility_async(_SET_SLEEP_MODE, False)
        if refusal:
            raise RuntimeError(refusal)
        await self.require_state(server, "prepared")

    async def bring_back(self, server: Any) -> None:
        if self.has_checkpoint_calls(server):
            await self.restore_checkpoint(server)
            return
        if self._is_prepared:
            await server.collective_rpc("checkpoint_restore")
            self._is_prepared = False
        await server.wake_up(adapters.KV_CACHE)


def _is_first(server: Any) -> bool:
    """Several API servers share the engines, and the first acts for all."""
    return bool(getattr(server.engine_core, "client_index", 0) == 0)


def _input(prompt: list[int], salt: str) -> dict[str, Any]:
    return {"type": "token", "prompt_token_ids": list(prompt), "cache_salt": salt}


def _member(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
