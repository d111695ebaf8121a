"""The node's settings, with their defaults. `config.py` reads them from a file."""

import os
from enum import Enum

import msgspec

# A time limit on moving memory grows by a second for each of these bytes.
_SLOWEST_RATE = 100 << 20


class Compress(Enum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


class Floor(msgspec.Struct, frozen=True):
    """Disk space to leave free: a size, or a share of the disk."""

    size: int = 0
    share: float = 0

    def on(self, capacity: int) -> int:
        return max(self.size, int(capacity * self.share))


def allowing_for(size: int, timeout: float) -> float:
    return timeout + size / _SLOWEST_RATE


class Metrics(msgspec.Struct, frozen=True):
    # HOST:PORT, or "" for no metrics and no health endpoint.
    listen: str = "127.0.0.1:9478"


class Kubernetes(msgspec.Struct, frozen=True):
    # None: look where installers put the kubelet's. "": there is no API server.
    kubeconfig: str | None = None


class StoreSettings(msgspec.Struct, frozen=True):
    min_free: Floor = Floor(share=0.2)
    # For these two, 0 means no limit.
    max_size: int = 0
    expire_after: float = 30 * 86400
    shared: str = ""
    registries: tuple[str, ...] = ()
    timeout: float = 3
    lease: float = 60


class Security(msgspec.Struct, frozen=True):
    key_file: str = "/etc/warmpod/cluster.key"
    encrypt: bool = True


class CaptureSettings(msgspec.Struct, frozen=True):
    ready_timeout: float = 1800
    dump_timeout: float = 1800
    concurrency: int = 2


class RestoreSettings(msgspec.Struct, frozen=True):
    concurrency: int = 4
    queue: int = 64


class MemorySettings(msgspec.Struct, frozen=True):
    loader: bool = True
    huge_pages: bool = True
    read_ahead: bool = True
    compress: Compress = Compress.AUTO


class GpuSettings(msgspec.Struct, frozen=True):
    timeout: float = 300
    resident_helper: bool = True
    # "": look where the GPU Operator, GKE and the distributions put it.
    driver_root: str = ""


class Settings(msgspec.Struct, frozen=True):
    listen: str = "/run/warmpod/cri.sock"
    containerd: str = "/run/containerd/containerd.sock"
    state_dir: str = "/var/lib/warmpod"
    run_dir: str = "/run/warmpod"
    runtimes: tuple[str, ...] = ("runc",)
    log_level: str = "info"
    log_format: str = "text"
    metrics: Metrics = Metrics()
    kubernetes: Kubernetes = Kubernetes()
    store: StoreSettings = StoreSettings()
    security: Security = Security()
    capture: CaptureSettings = CaptureSettings()
    restore: RestoreSettings = RestoreSettings()
    memory: MemorySettings = MemorySettings()
    gpu: GpuSettings = GpuSettings()

    def changed(self, **values: object) -> "Settings":
        """A copy with these values. store.min_free is written store_min_free."""
        fields = msgspec.to_builtins(self)
        for name, value in msgspec.to_builtins(values).items():
            section, _, key = name.partition("_")
            if name in fields:
                fields[name] = value
            else:
                fields[section][key] = value
        return msgspec.convert(fields, Settings)

    @property
    def store_dir(self) -> str:
        return os.path.join(self.state_dir, "store")

    @property
    def containers_dir(self) -> str:
        return os.path.join(self.run_dir, "containers")

    @property
    def gpu_socket(self) -> str:
        # The number is that of the helper's protocol: two releases can run during an upgrade.
        return os.path.join(self.run_dir, "gpu-2.sock")

    @property
    def gpu_copy_lock(self) -> str:
        return os.path.join(self.run_dir, "gpu-copy.lock")

    @property
    def copy_for_wrappers(self) -> str:
        """These settings, for calls that come to a wrapper without a plan."""
        return os.path.join(self.state_dir, "settings.json")

    def wrapper_for(self, runtime: str) -> str:
        return os.path.join(self.state_dir, "bin", os.path.basename(runtime))
