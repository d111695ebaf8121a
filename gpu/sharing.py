"""Whether the GPU memory that a container's processes share can be saved.

With a job file the driver saves CUDA IPC. It never saves exported or multicast memory, and hangs
on it. None of the three shows from outside a process. So wherever there could be sharing, an
engine's adapter or the pod's annotation must say what there is.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warmpod.api.errors import first_few
from warmpod.gpu.support import JOBS, unsupported
from warmpod.gpu.users import User
from warmpod.linux import procfs
from warmpod.snapshot.host import GpuSharing

_NCCL = re.compile(r".*/libnccl\.so[^/]*")
# These can make multicast objects within one process, too.
_COLLECTIVES = re.compile(r".*/lib(nccl|nvshmem_host)\.so[^/]*")
_NCCL_WITHOUT_EXPORTS = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
_GET_JOBS = f"install driver {JOBS} or later and cuda-checkpoint on the node"
_MAX_NAMED = 3


class EngineReport(NamedTuple):
    """What the adapters found in their engine's settings."""

    # The processes in which they saw no exported or multicast memory. CUDA IPC is not ruled out.
    checked: frozenset[int] = frozenset()
    # A setting that exports or multicasts GPU memory, and the fix.
    objection: str = ""


class Setting(NamedTuple):
    """What is known of a container from outside its processes."""

    gpu_count: int
    has_job: bool
    declared: GpuSharing | None
    variables: Mapping[str, str]
    command: Sequence[str]


def require_for_capture(users: Sequence[User], setting: Setting, engine: EngineReport) -> None:
    if engine.objection:
        raise unsupported(engine.objection)
    active = [user for user in users if user.contexts]
    if len(active) < 2 and not any(u.contexts > 1 and _has(u, _COLLECTIVES) for u in active):
        return
    if setting.declared is GpuSharing.NONE:
        return
    if all(user.pid in engine.checked for user in active):
        if len(active) > 1 and not setting.has_job and not _avoids_peer_access(setting):
            raise unsupported(_needs_job(active, setting))
    elif setting.declared is GpuSharing.IPC:
        _require_only_ipc(active, setting)
    else:
        raise unsupported(
            f"warmpod cannot tell whether {_names(active)} shares GPU memory, and the driver hangs"
            " on exported or multicast memory; set warmpod.io/gpu-sharing to none if nothing is"
            " shared, or to ipc if only CUDA IPC is used"
        )


def require_for_checkpoint(users: Sequence[User], setting: Setting) -> None:
    """An operator has asked to checkpoint this container, so only known sharing is refused."""
    ranks = [user for user in users if user.contexts and _has(user, _NCCL)]
    is_ruled_out = setting.declared is GpuSharing.NONE or _is_set(setting, NCCL_P2P_DISABLE="1")
    if setting.gpu_count > 1 and len(ranks) > 1 and not setting.has_job and not is_ruled_out:
        raise unsupported(_needs_job(ranks, setting))


def _require_only_ipc(active: Sequence[User], setting: Setting) -> None:
    if len(active) > 1 and not setting.has_job:
        raise unsupported(f"{_names(active)} shares GPU memory by CUDA IPC; {_GET_JOBS}")
    ranks = [user for user in active if _has(user, _NCCL)]
    if ranks and setting.gpu_count > 1 and not _is_set(setting, **_NCCL_WITHOUT_EXPORTS):
        wanted = " and ".join(f"{name}={value}" for name, value in _NCCL_WITHOUT_EXPORTS.items())
        raise unsupported(
            f"NCCL in {_names(ranks)} exports and multicasts GPU memory by default, which the"
            f" driver cannot save; set {wanted} in the pod"
        )


def _avoids_peer_access(setting: Setting) -> bool:
    is_off = any("disable-custom-all-reduce" in word.replace("_", "-") for word in setting.command)
    return is_off and _is_set(setting, NCCL_P2P_DISABLE="1")


def _needs_job(ranks: Sequence[User], setting: Setting) -> str:
    if setting.gpu_count == 1:
        return (
            f"{_names(ranks)} may share GPU memory by CUDA IPC; {_GET_JOBS}, or set"
            " warmpod.io/gpu-sharing to none if nothing is shared"
        )
    return (
        f"NCCL shares GPU memory in {_names(ranks)}; {_GET_JOBS}, or accept slower serving with"
        " NCCL_P2P_DISABLE=1, NCCL_SHM_DISABLE=1 and the engine's --disable-custom-all-reduce"
    )


def _is_set(setting: Setting, **wanted: str) -> bool:
    return wanted.items() <= setting.variables.items()


def _has(user: User, library: re.Pattern[str]) -> bool:
    return any(library.fullmatch(mapping.path) for mapping in user.mappings)


def _names(users: Sequence[User]) -> str:
    names = first_few([procfs.named(user.pid) for user in users], _MAX_NAMED)
    return names if len(users) == 1 else f"the group of {names}"
