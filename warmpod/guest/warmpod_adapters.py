"""What the adapters for vLLM and SGLang have in common.

An adapter calls the engine's own objects, in the engine's own process, so no admin route has to be
served. docs/details/engines.md names the versions.
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from warmpod.guest.warmpod_sharing import Option, Recipe, Settings, has_expandable_segments
else:
    from warmpod_sharing import Option, has_expandable_segments

# Xet keeps threads and connections to the hub after a download.
_ALWAYS = {"HF_HUB_DISABLE_XET": "1"}
# Each of these holds something that CRIU cannot save, or takes a pause for a hang.
_WITH_GPUS = {"NCCL_RAS_ENABLE": "0", "NCCL_IB_DISABLE": "1", "TORCH_NCCL_ENABLE_MONITORING": "0"}
# NCCL exports its buffers on the GPU and in RAM, and multicasts over NVSwitch.
NCCL = ("NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_NVLS_ENABLE")
ONE_NODE = Option("nnodes", 1, fix="run the engine on one node")
KV_CACHE = ["kv_cache"]

# The check of a restored engine. A model is sure of what follows this prompt, so noise seldom
# changes a token. The prompt and the answer together do not fill one block of vLLM's prefix cache.
_PROMPT = "A B C D E F"
_PROMPT_WITHOUT_TOKENIZER = range(1100, 1106)
TOKENS, TOP_TOKENS = 4, 5
# Of an embedding. Each of its numbers depends on every layer.
NUMBERS = 128
_POLL, _IDLE_WAIT, _DRAIN_WAIT = 0.02, 5, 60


class Declined(Exception):
    """The engine cannot be asked for an answer. That says nothing against it."""


class Entrance:
    """Where requests wait while the container sleeps. Use it on the server's own event loop."""

    def __init__(self, on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._opened = sys.modules["asyncio"].Event()
        # Requests that have been let in, and that the engine may not have counted yet.
        self.passing = 0

    def close(self) -> None:
        self._opened.clear()

    async def open(self) -> None:
        self._opened.set()

    async def __aenter__(self) -> None:
        while not self._opened.is_set():
            self._on_wait()
            await self._opened.wait()
        self.passing += 1

    async def __aexit__(self, *_: object) -> None:
        self.passing -= 1


class Adapter:
    name = ""
    oldest = newest = (0, 0)
    variables: dict[str, str] = {}  # noqa: RUF012
    recipe: Recipe
    # The class of the object that serves.
    server_module = server_class = ""
    # The methods of that object without which the cache stays in the snapshot.
    release_calls: tuple[str, ...]
    # Those of the engine's own way to prepare for a checkpoint, which is used if it is there.
    checkpoint_calls = ("checkpoint_prepare", "checkpoint_state", "checkpoint_restore")
    # Settings with which the engine tells other pods its address.
    advertising: tuple[Option, ...]

    def __init__(self, has_gpus: bool) -> None:
        self.has_gpus = has_gpus
        self.changes: list[str] = []
        # By the server's id.
        self.entrances: dict[int, Entrance] = {}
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
            self._set(dict.fromkeys(NCCL, "0"))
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

    def has_checkpoint_calls(self, server: Any) -> bool:
        return all(hasattr(server, name) for name in self.checkpoint_calls)

    def has_calls(self, server: Any) -> bool:
        has_ours = all(hasattr(server, name) for name in self.release_calls)
        return has_ours or self.has_checkpoint_calls(server)

    async def settled_state(self, server: Any) -> tuple[str, str]:
        """Both engines return from `checkpoint_prepare` before they have done it."""
        while True:
            state, error = await self.checkpoint_state(server)
            if state != "preparing":
                return state, error
            await pause()

    async def require_state(self, server: Any, wanted: str) -> None:
        state, error = await self.settled_state(server)
        if state != wanted:
            raise RuntimeError(error or f"its checkpoint state is {state}, not {wanted}")

    async def restore_checkpoint(self, server: Any) -> None:
        # After a release that ran out of time, the engine may still be preparing.
        await self.settled_state(server)
        await server.checkpoint_restore()
        await self.require_state(server, "running")

    async def answer(self, server: Any, has_served: bool) -> list[Any]:
        """One result for each data-parallel rank, because each has its own copy of the weights."""
        asyncio = sys.modules["asyncio"]
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _IDLE_WAIT
        # Another request in the same batch would change the last bits of every number.
        while self.is_busy(server):
            if loop.time() > deadline:
                raise Declined("it was busy with other requests")
            await pause()
        tokenizer = server.tokenizer
        prompt = _PROMPT_WITHOUT_TOKENIZER if tokenizer is None else tokenizer.encode(_PROMPT)
        return await self.ask(server, list(prompt), has_served)

    async def hold_requests(self, server: Any, on_wait: Callable[[], None]) -> bool:
        """Whether those in flight have ended in time."""
        if id(server) not in self.entrances:
            self.entrances[id(server)] = Entrance(on_wait)
            self.route_through(server, self.entrances[id(server)])
        entrance = self.entrances[id(server)]
        entrance.close()
        loop = sys.modules["asyncio"].get_running_loop()
        deadline = loop.time() + _DRAIN_WAIT
        while entrance.passing or self.is_busy(server):
            if loop.time() > deadline:
                return False
            await pause()
        return True

    def route_through(self, server: Any, entrance: Entrance) -> None:
        """Have every request to this server pass the entrance."""
        raise NotImplementedError

    def adjustments(self) -> dict[str, Callable[[Any], None]]:
        """What to do once each module is imported, by its name."""
        raise NotImplementedError

    def read(self, source: Any) -> Settings:
        """From the engine's parsed command line, or from the settings that it made of that."""
        raise NotImplementedError

    def turn_off_options(self, arguments: Any) -> None:
        raise NotImplementedError

    def own_loop(self, server: Any) -> Any:
        """The event loop on which it reads the engine's results. None until it has chosen one."""
        raise NotImplementedError

    def is_busy(self, server: Any) -> bool:
        raise NotImplementedError

    async def ask(self, server: Any, prompt: list[int], has_served: bool) -> list[Any]:
        """Greedy tokens can stay the same when a weight has changed, so add log-probabilities."""
        raise NotImplementedError

    async def checkpoint_state(self, server: Any) -> tuple[str, str]:
        """The state's name, and the error if it is "failed"."""
        raise NotImplementedError

    async def can_release(self, server: Any) -> bool:
        raise NotImplementedError

    async def release(self, server: Any) -> None:
        raise NotImplementedError

    async def bring_back(self, server: Any) -> None:
        raise NotImplementedError


async def pause() -> None:
    await sys.modules["asyncio"].sleep(_POLL)


async def last_of(results: Any) -> Any:
    return [result async for result in results][-1]


def new_name() -> str:
    """For a request, and for a part of the prefix cache that no other request can reach."""
    return f"warmpod-{os.urandom(8).hex()}"


def quietly(step: Callable[..., None], *arguments: Any) -> bool:
    """Whether the step succeeded."""
    try:
        step(*arguments)
    except Exception as error:  # noqa: BLE001 - the engine must start, with or without us
        print(f"warmpod: the engine adapter failed: {error!r}", file=sys.stderr)
        return False
    return True
