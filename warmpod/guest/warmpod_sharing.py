"""Tells whether an engine's process exports or multicasts GPU memory.

The driver can save legacy CUDA IPC. It cannot save memory that went through
cuMemExportToShareableHandle, nor a multicast object, and a checkpoint that meets one hangs.

There are two checks. A Recipe reads the settings, which covers libraries that export in native
code. Exports watches the calls that Python code makes, which covers the many models that export
whatever the settings say.
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    # The values that an engine's settings hold under a name.
    Settings = Callable[[str], list[Any]]

_HARM = "shares GPU memory in a way that the driver cannot save"
_SYMMETRIC = "_C._distributed_c10d._SymmetricMemory"
_SEND_TENSOR = "UntypedStorage._share_cuda_"
# By module. PyTorch's and FlashInfer's Python code exports through these too.
WATCHED = {
    "torch": (f"{_SYMMETRIC}.empty_strided_p2p", f"{_SYMMETRIC}.rendezvous", _SEND_TENSOR),
    "cuda.bindings.driver": (
        "cuMemExportToShareableHandle",
        "cuMemImportFromShareableHandle",
        "cuMulticastCreate",
    ),
    "vllm.utils.vmm_driver": ("VmmDriver.export_fd", "VmmDriver.import_fd"),
}


def has_expandable_segments() -> bool:
    options = (os.environ.get(f"PYTORCH{part}_ALLOC_CONF", "") for part in ("", "_CUDA"))
    return any("expandable_segments:True" in text for text in options)


class Variable:
    """A variable that turns one way of exporting on or off."""

    def __init__(
        self, name: str, off: str = "0", *, is_opt_in: bool = False, sizes: tuple[str, ...] = ()
    ) -> None:
        """With `sizes`, it matters only if one of those kinds of parallelism is in use."""
        self.name, self.off, self.is_opt_in, self.sizes = name, off, is_opt_in, sizes

    def is_off(self) -> bool:
        # NCCL takes a word that is not a number for its default, which is on.
        words = ("false", "no", "n", "off") if self.name.startswith("SGLANG_") else ()
        return os.environ.get(self.name, "").lower() in (self.off, *words)


class Option:
    """A setting of the engine. Any value that is not known to be harmless counts against it."""

    def __init__(
        self,
        name: str,
        *harmless: Any,
        fix: str = "leave it out",
        label: str = "",
        is_harmless: Callable[[Any], bool] | None = None,
    ) -> None:
        self.name, self.harmless, self._fix = name, harmless, fix
        self._label = label or "--" + name.replace("_", "-")
        self._is_harmless = is_harmless or harmless.__contains__

    def problems(self, settings: Settings) -> Iterator[str]:
        for value in settings(self.name):
            if value and not self._is_harmless(value):
                # A connector's settings can be long, and can hold a secret.
                shown = f"={value}"[:60] if type(value) in (str, int) else ""
                yield f"{self._label}{shown} {_HARM}; {self._fix}"


class Recipe:
    """The settings with which several workers of one engine export nothing."""

    def __init__(
        self,
        *,
        sizes: tuple[str, ...],
        variables: tuple[Variable, ...],
        options: tuple[Option, ...],
        automatic: tuple[Option, ...],
        libraries: tuple[str, ...] = (),
        is_known: Callable[[str], bool] = bool,
    ) -> None:
        """The engine may turn `automatic` options on itself. It imports `libraries` only to use."""
        self.sizes, self.variables, self.libraries = sizes, variables, libraries
        self.options, self.automatic, self._is_known = options, automatic, is_known

    def has_several_workers(self, settings: Settings) -> bool:
        if not any(settings(name) for name in self.sizes):
            raise LookupError("the engine's settings do not give the number of workers")
        return _is_parallel(settings, self.sizes)

    def missing(self, settings: Settings) -> dict[str, str]:
        """The variables to set, with their values."""
        unset = (each for each in self._relevant(settings) if each.name not in os.environ)
        return {each.name: each.off for each in unset if not each.is_opt_in}

    def choices(self, settings: Settings) -> Iterator[str]:
        """What is turned on. The likeliest cause comes first, since one leads to others."""
        for option in self.options:
            yield from option.problems(settings)
        for each in self._relevant(settings):
            if each.name in os.environ and not each.is_off():
                value = os.environ[each.name][:20]
                yield f"{each.name}={value} {_HARM}; remove it, or set it to {each.off}"
        for option in self.automatic:
            yield from option.problems(settings)

    def problems(self, settings: Settings) -> Iterator[str]:
        yield from self.choices(settings)
        for name, off in self.missing(settings).items():
            yield f"{name} is not set, so the engine {_HARM}; set it to {off} in the pod"
        for name in self.libraries:
            if name in sys.modules:
                yield f"the engine uses {name}, which {_HARM}; leave out the option that needs it"

    def _relevant(self, settings: Settings) -> Iterator[Variable]:
        for each in self.variables:
            if self._is_known(each.name) and (not each.sizes or _is_parallel(settings, each.sizes)):
                yield each


def _is_parallel(settings: Settings, sizes: tuple[str, ...]) -> bool:
    return any(value and value > 1 for name in sizes for value in settings(name))


class Exports:
    """Notes the first call that exports. The call itself goes through unchanged."""

    def __init__(self) -> None:
        self.problem = ""

    def watch(self, module: Any) -> None:
        for path in WATCHED[module.__name__]:
            *parents, name = path.split(".")
            owner = functools.reduce(getattr, parents, module)
            noting = self._noting(path, getattr(owner, name))
            is_static = isinstance(vars(owner).get(name), staticmethod)
            setattr(owner, name, staticmethod(noting) if is_static else noting)

    def _noting(self, path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def noting(*arguments: Any, **named: Any) -> Any:
            self.problem = self.problem or _explain(path, sys._getframe(1))
            return call(*arguments, **named)

        return noting


def _explain(path: str, frame: Any) -> str:
    if path == _SEND_TENSOR:
        # PyTorch sends a tensor by legacy CUDA IPC, unless it lies in an expandable segment.
        cause = f"sending tensors between processes with expandable_segments:True {_HARM}"
        return f"{cause}; leave that allocator option out" if has_expandable_segments() else ""
    while frame.f_back and _module_of(frame).startswith(("torch.", "flashinfer.")):
        frame = frame.f_back
    call = path.replace(_SYMMETRIC, "SymmetricMemory")
    cause = f"{_module_of(frame)[:200]} called {call}, which {_HARM}"
    return f"{cause}; turn that feature off, or run this model without snapshots"


def _module_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))
