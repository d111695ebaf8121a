"""The node's settings, with their defaults. `warmpod.config` reads them from a file."""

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


class Settings(msgspec.Struct, frozen=True):
    listen: str = "/run/warmpod/cri.sock"
    containerd: str = "/run/containerd/containerd.sock"
    state_dir: str = "/var/lib/warmpod"
    run_dir: str = "/run/warmpod"
    runtimes: tuple[str, ...] = ("runc",)
    log_level: str = "info"
    log_format: str = "text"
    # HOST:PORT, or "" for no metrics and no health endpoint.
    metrics_listen: str = "127.0.0.1:9478"
    # None: look where installers put the kubelet's. "": there is no API server.
    kubernetes_kubeconfig: str | None = None
    store_min_free: Floor = Floor(share=0.2)
    # For these two, 0 means no limit.
    store_max_size: int = 0
    store_expire_after: float = 30 * 86400
    store_shared: str = ""
    store_registries: tuple[str, ...] = ()
    store_timeout: float = 3
    store_lease: float = 60
    security_key_file: str = "/etc/warmpod/cluster.key"
    security_encrypt: bool = True
    capture_ready_timeout: float = 1800
    capture_dump_timeout: float = 1800
    capture_concurrency: int = 2
    restore_concurrency: int = 4
    restore_queue: int = 64
    memory_loader: bool = True
    memory_huge_pages: bool = True
    memory_read_ahead: bool = True
    memory_compress: Compress = Compress.AUTO
    gpu_timeout: float = 300
    gpu_resident_helper: bool = True
    # "": look where the GPU Operator, GKE and the distributions put it.
    gpu_driver_root: str = ""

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
