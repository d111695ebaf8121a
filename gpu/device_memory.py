"""The driver's calls for custom storage, and for copies. Only the helper process makes them.

They go through ctypes: the bindings cannot pass the pointer in which the driver returns a mapping.
"""

import ctypes
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

from warmpod.linux import page_cache

_PORTABLE = 1


class _PerDevice(ctypes.Structure):
    _fields_ = (("pointer", c_uint64), ("size", c_size_t), ("stream", c_void_p))


class _StorageInfo(ctypes.Structure):
    _fields_ = (("handle", c_void_p), ("devices", POINTER(_PerDevice)), ("count", c_uint))


class _CheckpointArguments(ctypes.Structure):
    _fields_ = (("out", POINTER(POINTER(_StorageInfo))), ("reserved", c_char * 56))


class _RestoreArguments(ctypes.Structure):
    _fields_ = (
        ("pairs", c_void_p),
        ("pair_count", c_uint),
        ("padding", c_uint),
        ("out", POINTER(POINTER(_StorageInfo))),
        ("reserved", c_char * 40),
    )


class DeviceMapping(NamedTuple):
    """Another process's memory on one GPU, mapped into this one."""

    # An index into the GPUs that `Gpus` was given.
    gpu: int
    pointer: int
    size: int
    stream: int | None


class DeviceOperation(NamedTuple):
    """A checkpoint or a restore that has begun. It cannot be called off."""

    handle: int
    mappings: list[DeviceMapping]


def raw_uuid(name: str) -> bytes:
    return uuid.UUID(name.removeprefix("GPU-")).bytes


class Gpus:
    """Takes seconds to make, and holds a context on each GPU until this process exits."""

    def __init__(self, library: str, uuids: Sequence[str]) -> None:
        self._cuda, count, devices = ctypes.CDLL(library), c_int(), {}
        self.call("cuInit", 0)
        self.call("cuDeviceGetCount", byref(count))
        for ordinal in range(count.value):
            self.call("cuDeviceGet", byref(device := c_int()), ordinal)
            self.call("cuDeviceGetUuid_v2", raw := ctypes.create_string_buffer(16), device)
            devices[raw.raw] = device
        self._contexts: list[int | None] = []
        for name in uuids:
            if raw_uuid(name) not in devices:
                raise RuntimeError(f"CUDA does not list {name}")
            self.call(
                "cuDevicePrimaryCtxRetain", byref(made := c_void_p()), devices[raw_uuid(name)]
            )
            self._contexts.append(made.value)

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._cuda, name)(*arguments):
            raise RuntimeError(f"{name} gave error {code}")

    def use(self, gpu: int) -> None:
        """For this thread's later calls."""
        self.call("cuCtxSetCurrent", c_void_p(self._contexts[gpu]))

    def begin_checkpoint(self, pid: int) -> DeviceOperation:
        arguments = _CheckpointArguments(ctypes.pointer(info := POINTER(_StorageInfo)()))
        self.use(0)
        self.call("cuCheckpointProcessCheckpoint", pid, byref(arguments))
        return self._operation(info.contents)

    def begin_restore(self, pid: int, pairs: Sequence[tuple[str, str]]) -> DeviceOperation:
        table = ctypes.create_string_buffer(b"".join(raw_uuid(n) for pair in pairs for n in pair))
        out = ctypes.pointer(info := POINTER(_StorageInfo)())
        arguments = _RestoreArguments(
            ctypes.addressof(table) if pairs else None, len(pairs), 0, out
        )
        self.use(0)
        self.call("cuCheckpointProcessRestore", pid, byref(arguments))
        return self._operation(info.contents)

    def complete(self, operation: DeviceOperation) -> None:
        self.use(0)
        self.call("cuCheckpointOperationComplete", c_void_p(operation.handle))

    def _operation(self, info: _StorageInfo) -> DeviceOperation:
        mappings = []
        for device in info.devices[: info.count]:
            self.call("cuStreamGetCtx", c_void_p(device.stream), byref(context := c_void_p()))
            gpu = self._contexts.index(context.value)
            mappings.append(DeviceMapping(gpu, device.pointer, device.size, device.stream))
        return DeviceOperation(info.handle, mappings)

    @contextmanager
    def pinned(self, size: int) -> Iterator[memoryview]:
        """A buffer that every GPU can copy to and from by itself."""
        self.use(0)
        self.call("cuMemHostAlloc", byref(address := c_void_p()), c_size_t(size), _PORTABLE)
        try:
            yield page_cache.view_at(address.value or 0, size)
        finally:
            self._cuda.cuMemFreeHost(address)

    def read(self, mapping: DeviceMapping, offset: int, into: memoryview) -> None:
        there, here = c_uint64(mapping.pointer + offset), c_void_p(page_cache.address_of(into))
        self._copy(mapping, "cuMemcpyDtoHAsync_v2", here, there, c_size_t(len(into)))

    def write(self, mapping: DeviceMapping, offset: int, data: memoryview) -> None:
        there, here = c_uint64(mapping.pointer + offset), c_void_p(page_cache.address_of(data))
        self._copy(mapping, "cuMemcpyHtoDAsync_v2", there, here, c_size_t(len(data)))

    def clear(self, mapping: DeviceMapping, offset: int, size: int) -> None:
        self._copy(
            mapping, "cuMemsetD8Async", c_uint64(mapping.pointer + offset), 0, c_size_t(size)
        )

    def _copy(self, mapping: DeviceMapping, name: str, *arguments: object) -> None:
        """It waits for the copy, so the buffer is free again. Other threads keep the GPU busy."""
        self.use(mapping.gpu)
        self.call(name, *arguments, c_void_p(mapping.stream))
        self.call("cuStreamSynchronize", c_void_p(mapping.stream))
