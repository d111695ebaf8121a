"""The adapter for SGLang."""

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

# Set if the adapter has added the memory saver. Further tokenizer processes inherit it.
_ADDED_SAVER = "WARMPOD_ADDED_MEMORY_SAVER"
_FLUSH_WAIT = 5
_WITHOUT_LOGPROBS = ("DFLASH", "DSPARK", "UNO")
# SGLang serves these whatever its options are, but they free memory only with the memory saver.
_SAVERS_CALLS = ("release_memory_occupation", "resume_memory_occupation", "checkpoint_prepare")


class Sglang(adapters.Adapter):
    name = "SGLang"
    oldest, newest = (0, 5), (1, 0)
    server_module, server_class = "sglang.srt.managers.tokenizer_manager", "TokenizerManager"
    release_calls = (
        "pause_generation",
        "release_memory_occupation",
        "resume_memory_occupation",
        "continue_generation",
    )
    advertising = (adapters.ONE_NODE, Option("disaggregation_mode", "null"))
    recipe = Recipe(
        # The long names are those of the parsed command line in 0.5.10.
        sizes=(
            *("tp_size", "pp_size", "dp_size", "attn_dp_size"),
            *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
        ),
        variables=(
            *map(Variable, adapters.NCCL),
            Variable("SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2"),
            Variable("SGLANG_ENABLE_DCP_PUSH_COMBINE", sizes=("dcp_size",)),
            Variable("SGLANG_USE_JIT_ALL_REDUCE", is_opt_in=True),
            Variable("SGLANG_ENABLE_PCIE_IPC_ALLREDUCE", is_opt_in=True),
        ),
        options=(
            adapters.ONE_NODE,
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
    _AT_ODDS = (
        *("--config", "--disaggregation-mode", "--remote-instance"),
        *("--no-enable-memory", "--enable-paged-experts"),
    )
    _has_saver = _is_released = _is_acting = False

    def adjustments(self) -> dict[str, Callable[[Any], None]]:
        managers = "sglang.srt.managers"
        return {
            "sglang.srt.server_args": self._adjust_arguments,
            f"{managers}.scheduler": lambda m: self.keep_settings(m.Scheduler, "server_args"),
            self.server_module: self._adjust_server,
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
                os.environ[_ADDED_SAVER] = "1"
            self._has_saver = self._SAVER in argv
            return prepare(argv)

        # By now a config file has been merged in, and short forms of options are spelled out.
        @functools.wraps(create)
        def from_cli_args(kind: type, args: Any, *more: Any, **named: Any) -> Any:
            adapters.quietly(self.turn_off_exports, args)
            return create(kind, args, *more, **named)

        module.prepare_server_args = prepare_server_args
        module.ServerArgs.from_cli_args = classmethod(from_cli_args)

    def _adjust_server(self, module: Any) -> None:
        kind = module.TokenizerManager
        for name in _SAVERS_CALLS:
            if hasattr(kind, name):
                setattr(kind, name, self._for_warmpod_alone(getattr(kind, name)))
        self.keep_settings(kind, "server_args")

    def _for_warmpod_alone(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Otherwise the option that the adapter added would let any client discard the weights."""

        @functools.wraps(call)
        async def guarded(*arguments: Any, **named: Any) -> Any:
            if _ADDED_SAVER in os.environ and not self._is_acting:
                raise ValueError(f"{call.__name__} needs {self._SAVER}")
            return await call(*arguments, **named)

        return guarded

    async def _as_warmpod(self, call: Any) -> Any:
        self._is_acting = True
        try:
            return await call
        finally:
            self._is_acting = False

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

    def own_loop(self, server: Any) -> Any:
        return getattr(server, "event_loop", None)

    def is_busy(self, server: Any) -> bool:
        return bool(server.rid_to_state)

    def route_through(self, server: Any, entrance: adapters.Entrance) -> None:
        generate_request = server.generate_request

        async def waiting(*arguments: Any, **named: Any) -> Any:
            async with entrance:
                results = generate_request(*arguments, **named)
                try:
                    async for result in results:
                        yield result
                finally:
                    # Its clean-up aborts a request whose client has left.
                    await results.aclose()

        server.generate_request = waiting

    async def ask(self, server: Any, prompt: list[int], has_served: bool) -> list[Any]:
        if server.is_pause:
            raise adapters.Declined("it was paused")
        if server.is_generation:
            ranks = getattr(server, "elastic_worker_count", None) or server.server_args.dp_size
            requests = (self._generate(server, prompt, rank) for rank in range(ranks))
            results = list(await sys.modules["asyncio"].gather(*requests))
        elif has_served:
            raise adapters.Declined("a request for an embedding could read its prefix cache")
        else:
            results = [await self._embed(server, prompt)]
        # A server that has had requests keeps its cache. No later request can reach our entry.
        if not has_served:
            # It waits for the scheduler, which may have one more batch in flight.
            reply = await server.flush_cache(_FLUSH_WAIT)
            if not reply.success:
                raise adapters.Declined("its prefix cache could not be flushed")
        return results

    async def _generate(self, server: Any, prompt: list[int], rank: int) -> dict[str, Any]:
        # Some kinds of speculative decoding refuse a request for log-probabilities.
        algorithm = str(server.server_args.speculative_algorithm).upper()
        has_logprobs = not algorithm.startswith(_WITHOUT_LOGPROBS)
        options = {"temperature": 0, "max_new_tokens": adapters.TOKENS, "ignore_eos": True}
        request = self._messages().GenerateReqInput(
            input_ids=list(prompt),
            sampling_params=options,
            return_logprob=has_logprobs,
            top_logprobs_num=adapters.TOP_TOKENS if has_logprobs else 0,
            extra_key=adapters.new_name(),
            routed_dp_rank=rank,
            log_metrics=False,
        )
        result = await adapters.last_of(server.generate_request(request, None))
        if not has_logprobs:
            return {"tokens": result["output_ids"]}
        steps = result["meta_info"]["output_top_logprobs"]
        logprobs = [entry[0] for step in steps for entry in step]
        return {"tokens": result["output_ids"], "logprobs": logprobs}

    async def _embed(self, server: Any, prompt: list[int]) -> dict[str, Any]:
        request = self._messages().EmbeddingReqInput(input_ids=prompt, log_metrics=False)
        result = await adapters.last_of(server.generate_request(request, None))
        embedding = result["embedding"]
        # A reranker gives one number.
        is_list = isinstance(embedding, list)
        return {"embedding": embedding[-adapters.NUMBERS :] if is_list else embedding}

    async def checkpoint_state(self, server: Any) -> tuple[str, str]:
        reply = await server.checkpoint_state()
        return reply.state.value, reply.message

    async def can_release(self, server: Any) -> bool:
        return self._has_saver

    async def release(self, server: Any) -> None:
        # Its health check is a request, and a scheduler that has one fails on the release.
        while self.is_busy(server):
            await adapters.pause()
        # Only now, because a request that the pause holds back is in that table too.
        if self.has_checkpoint_calls(server):
            reply = await self._as_warmpod(server.checkpoint_prepare("abort"))
            if not reply.success:
                raise RuntimeError(reply.message)
            await self.require_state(server, "prepared")
            return
        await server.pause_generation(self._messages().PauseGenerationReqInput())
        self._is_released = True
        request = self._messages().ReleaseMemoryOccupationReqInput(tags=adapters.KV_CACHE)
        await self._as_warmpod(server.release_memory_occupation(request, None))

    async def bring_back(self, server: Any) -> None:
        if self.has_checkpoint_calls(server):
            await self.restore_checkpoint(server)
            return
        # A scheduler dies if it is asked to resume what it was never asked to release.
        if self._is_released:
            request = self._messages().ResumeMemoryOccupationReqInput(tags=adapters.KV_CACHE)
            await self._as_warmpod(server.resume_memory_occupation(request, None))
            self._is_released = False
        await server.continue_generation(self._messages().ContinueGenerationReqInput())

    def _messages(self) -> Any:
        return sys.modules["sglang.srt.managers.io_struct"]
