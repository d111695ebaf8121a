"""Adapters that make vLLM and SGLang fit for a capture.

An adapter is chosen when its engine is imported. It calls the engine's own objects, in the
engine's own process, so no admin route has to be served. docs/engines.md names the versions.
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Xet keeps threads and connections to the hub after a download.
_ALWAYS = {"HF_HUB_DISABLE_XET": "1"}
# Each of these holds something that the driver or CRIU cannot save, or takes a pause for a hang.
_WITH_GPUS = {
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}
_KV_CACHE = ["kv_cache"]


class Adapter:
    name = ""
    oldest = newest = (0, 0)
    variables: dict[str, str] = {}  # noqa: RUF012
    # The module that makes the engine's settings, and the class of the object that serves.
    settings_module = server_module = server_class = ""

    def __init__(self, has_gpus: bool) -> None:
        self.has_gpus = has_gpus
        self.changes: list[str] = []

    def set_variables(self) -> None:
        wanted = {**_ALWAYS, **self.variables, **(_WITH_GPUS if self.has_gpus else {})}
        for name, value in wanted.items():
            if name not in os.environ:
                os.environ[name] = value
                self.changes.append(f"{name}={value}")

    def may_remap_memory(self) -> bool:
        """Both engines free the cache by way of an allocator that refuses this option."""
        options = (os.environ.get(f"PYTORCH{part}_ALLOC_CONF", "") for part in ("", "_CUDA"))
        return self.has_gpus and not any("expandable_segments:True" in text for text in options)

    def adjust_settings(self, module: Any) -> None:
        raise NotImplementedError

    async def can_release(self, server: Any) -> bool:
        raise NotImplementedError

    async def release(self, server: Any) -> None:
        raise NotImplementedError

    async def bring_back(self, server: Any) -> None:
        raise NotImplementedError


class Vllm(Adapter):
    name = "vLLM"
    # Before 0.31 the cache can be dropped only by copying the weights into pinned RAM as well.
    oldest, newest = (0, 31), (0, 35)
    # A forked worker would keep its parent's device files open.
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # noqa: RUF012
    settings_module = "vllm.engine.arg_utils"
    server_module, server_class = "vllm.v1.engine.async_llm", "AsyncLLM"
    _is_prepared = False

    def adjust_settings(self, module: Any) -> None:
        create = module.EngineArgs.create_engine_config

        @functools.wraps(create)
        def create_engine_config(arguments: Any, *more: Any, **named: Any) -> Any:
            if self._wants_sleep_mode(arguments):
                arguments.enable_sleep_mode = True
                self.changes.append("--enable-sleep-mode")
            return create(arguments, *more, **named)

        module.EngineArgs.create_engine_config = create_engine_config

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
    settings_module = "sglang.srt.server_args"
    server_module, server_class = "sglang.srt.managers.tokenizer_manager", "TokenizerManager"
    _SAVER = "--enable-memory-saver"
    # A config file may say anything, and the others move the cache or the weights themselves.
    _AT_ODDS = ("--config", "--disaggregation-mode", "--remote-instance", "--no-enable-memory")
    _has_saver = False

    def adjust_settings(self, module: Any) -> None:
        prepare = module.prepare_server_args

        @functools.wraps(prepare)
        def prepare_server_args(argv: list[str]) -> Any:
            if self._SAVER not in argv and self._wants_saver(argv):
                argv = [*argv, self._SAVER]
                self.changes.append(self._SAVER)
            self._has_saver = self._SAVER in argv
            return prepare(argv)

        module.prepare_server_args = prepare_server_args

    def _wants_saver(self, argv: list[str]) -> bool:
        is_installed = __import__("importlib.util").util.find_spec("torch_memory_saver")
        is_at_odds = any(word.startswith(self._AT_ODDS) for word in argv)
        return bool(is_installed and not is_at_odds and self.may_remap_memory())

    async def can_release(self, server: Any) -> bool:
        return self._has_saver

    async def release(self, server: Any) -> None:
        # Its health check is a request, and a scheduler that has one fails on this call.
        while server.rid_to_state:
            await sys.modules["asyncio"].sleep(0.05)
        request = self._messages().ReleaseMemoryOccupationReqInput(tags=_KV_CACHE)
        await server.release_memory_occupation(request, None)

    async def bring_back(self, server: Any) -> None:
        request = self._messages().ResumeMemoryOccupationReqInput(tags=_KV_CACHE)
        await server.resume_memory_occupation(request, None)

    def _messages(self) -> Any:
        return sys.modules["sglang.srt.managers.io_struct"]


ADAPTERS: dict[str, type[Adapter]] = {"vllm": Vllm, "sglang": Sglang}


class Engines:
    """On sys.meta_path. It finds nothing itself: it only acts around the few imports it knows."""

    def __init__(self, has_gpus: bool, instances: Callable[[type], list[Any]]) -> None:
        self._has_gpus, self._instances = has_gpus, instances
        self._adapter: Adapter | None = None
        self._found = ""
        self._finding: set[str] = set()
        self._released: list[Any] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        adapter = self._adapter
        is_first_engine = name in ADAPTERS and not self._found
        if not is_first_engine and not (adapter and name == adapter.settings_module):
            return None
        spec = None if name in self._finding else self._find_elsewhere(name, path, target)
        # Only this kind of loader belongs to one module alone.
        if spec is None or type(spec.loader).__name__ != "SourceFileLoader":
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        # Not now: libraries also look for an engine that they never import.
        def exec_module(module: Any) -> None:
            if adapter is None:
                _quietly(self._recognise, name, os.path.dirname(module.__file__))
            execute(module)
            if adapter is not None:
                _quietly(adapter.adjust_settings, module)

        loader.exec_module = exec_module
        return spec

    def _find_elsewhere(self, name: str, path: Any, target: Any) -> Any:
        # Another finder of this kind will ask this one in turn.
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            return next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)

    def _recognise(self, package: str, folder: str) -> None:
        kind, version = ADAPTERS[package], _version(folder)
        self._found = f"{kind.name} {version or 'of an unknown version'}"
        numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
        if kind.oldest <= numbers <= kind.newest:
            self._adapter = kind(self._has_gpus)
            self._adapter.set_variables()

    def describe(self) -> str:
        """Lines: the engine, whether it has an adapter, and each setting that was added."""
        if self._adapter:
            return "\n".join([self._found, "adapted", *self._adapter.changes])
        return self._found

    def servers(self) -> list[Any]:
        adapter = self._adapter
        module = sys.modules.get(adapter.server_module) if adapter else None
        if adapter is None or module is None:
            return []
        kind = getattr(module, adapter.server_class)
        return [server for server in self._instances(kind) if type(server) is kind]

    async def release(self, servers: list[Any]) -> str:
        for server in servers:
            if self._adapter and await self._adapter.can_release(server):
                # Noted first: a release that fails half-way must be taken back too.
                self._released.append(server)
                await self._adapter.release(server)
        return "released" if self._released else ""

    @property
    def is_released(self) -> bool:
        return bool(self._released)

    async def bring_back(self) -> None:
        while self._adapter and self._released:
            await self._adapter.bring_back(self._released[-1])
            self._released.pop()


def _version(folder: str) -> str:
    """From the source, because the variables must be set before any of the engine runs."""
    for name in ("_version.py", "version.py"):
        if os.path.exists(os.path.join(folder, name)):
            with open(os.path.join(folder, name), encoding="utf-8") as lines:
                for line in lines:
                    value = line.rpartition("=")[2].strip()
                    if line.startswith("__version__ =") and value[:1] in "'\"":
                        return value.strip("'\"")
    return ""


def _quietly(step: Callable[..., None], *arguments: Any) -> None:
    try:
        step(*arguments)
    except Exception as error:  # noqa: BLE001 - the engine must start, with or without us
        print(f"warmpod: the engine adapter failed: {error!r}", file=sys.stderr)
