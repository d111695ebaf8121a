"""The schema of the config file: each config key, its default, and the values that it allows.

Every restore imports this module, so the code that parses values is in `config.py`.
"""

import os
from enum import Enum
from typing import Annotated, Literal

import msgspec

# A time limit on moving memory grows by a second for each of these bytes.
_SLOWEST_RATE = 100 << 20


class Compress(Enum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


class Floor(msgspec.Struct, frozen=True):
    """A size, or a share of a disk or of the node's RAM."""

    size: int = 0
    share: float = 0

    def on(self, capacity: int) -> int:
        return max(self.size, int(capacity * self.share))


def allowing_for(size: int, timeout: float) -> float:
    return timeout + size / _SLOWEST_RATE


class Rule(msgspec.Struct, frozen=True):
    """What a config file may give for one config key.

    Settings stored in a plan are not held to it, so a release that narrows a rule still reads them.
    """

    # The name of the parser in `config.py`.
    form: str
    # Completes the sentence "It must be ...".
    allowed: str
    # The bounds of a number, or of a path's length in bytes.
    least: float = 0
    most: float = float("inf")
    # The word that turns the setting off. Its value is then 0, or "" if the word is "".
    off: str | None = None


def _count(least: int, most: int) -> Rule:
    return Rule("count", f"a whole number from {least} to {most}", least, most)


def _path(allowed: str, off: str | None = None) -> Rule:
    return Rule("path", allowed, most=1024, off=off)


_FOLDER = "a folder's absolute path, without spaces, quotes, backslashes or #"
Flag = Annotated[bool, Rule("word", "true or false")]
Duration = Annotated[
    float, Rule("duration", 'a duration from "1s" to "7d", such as "90s" or "30m"', 1, 7 * 86400)
]
Socket = Annotated[
    str, Rule("socket", "an absolute path of at most 107 bytes, or unix://PATH", most=107)
]


class Metrics(msgspec.Struct, frozen=True):
    listen: Annotated[
        str, Rule("address", 'an address and a port, such as "127.0.0.1:9478", or ""')
    ] = "127.0.0.1:9478"
    """The address for metrics and health. An empty string turns both off."""


class Kubernetes(msgspec.Struct, frozen=True):
    kubeconfig: Annotated[str | None, _path('an absolute path, or "" for no API server', "")] = None
    """The credentials for reading pods and posting events. The default is the kubelet's own."""


class StoreSettings(msgspec.Struct, frozen=True):
    min_free: Annotated[
        Floor, Rule("floor", 'a size such as "200Gi", or a share such as "20%"')
    ] = Floor(share=0.2)
    """The disk space that captures must leave free, as a size or a percentage. Keep it above the
    kubelet's eviction thresholds.
    """
    # A bare 200 is more likely a missing unit than 200 bytes, and would empty the store.
    max_size: Annotated[
        int,
        Rule("size", 'a size of at least "1Mi", such as "500Gi", or "none"', 1 << 20, off="none"),
    ] = 0
    """The most space that the node's snapshots may use. The least recently used are removed first.
    """
    expire_after: Annotated[
        float, Rule("duration", 'a duration such as "30d", or "never"', 1, off="never")
    ] = 30 * 86400
    """How long an unused snapshot is kept."""
    shared: Annotated[
        str,
        Rule(
            "store",
            "a folder's absolute path, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX,"
            ' az://CONTAINER/PREFIX, oci://REGISTRY/REPOSITORY, or ""',
            off="",
        ),
    ] = ""
    """The directory, or the `s3://…`, `gs://…`, `az://…` or `oci://…` address, through which nodes
    share snapshots.
    """
    endpoint: Annotated[str, Rule("url", 'an http:// or https:// URL, or ""', off="")] = ""
    """The URL of a bucket's service, if it is not its cloud's usual one."""
    region: Annotated[str, Rule("word", 'a region such as "eu-west-1", or ""', most=64)] = ""
    """The region of an S3 bucket. If it is empty, `AWS_REGION` or the AWS profile applies."""
    registries: Annotated[
        tuple[str, ...], Rule("registries", 'a list of hosts, such as ["registry.example:5000"]')
    ] = ()
    """The registries that `warmpod.io/from` may name, besides the shared store's."""
    timeout: Duration = 3
    """How long a pod waits for a shared store to answer."""
    lease: Duration = 60
    """How soon after a node's death another may capture its workload, or use its periodic save."""
    retention_check: Duration = 120
    """How often the node looks for deleted namespaces."""


class Security(msgspec.Struct, frozen=True):
    key_file: Annotated[str, _path("an absolute path")] = "/etc/warmpod/cluster.key"
    """The file that holds the cluster keys."""
    encrypt: Flag = True
    """With `false`, snapshots that leave the node are authenticated but not encrypted."""
    trusted_keys: Annotated[
        tuple[str, ...], Rule("keys", "a list of keys, each as `warmpod key public` prints it")
    ] = ()
    """The public keys of the clusters whose promotions this one takes."""


class CaptureSettings(msgspec.Struct, frozen=True):
    ready_timeout: Duration = 1800
    """How long a source pod may take to get ready."""
    dump_timeout: Duration = 1800
    """How long CRIU's dump may take. Each 100 MiB of memory adds a second."""
    concurrency: Annotated[int, _count(1, 64)] = 2
    """How many containers may be paused for a capture at once."""
    trial: Flag = True
    """Whether a new snapshot gets a trial restore before it is published."""


class RestoreSettings(msgspec.Struct, frozen=True):
    concurrency: Annotated[int, _count(1, 64)] = 4
    """How many containers may be restored at once."""
    queue: Annotated[int, _count(0, 1000)] = 64
    """How many more containers may wait for a restore. Any beyond that start cold."""
    skip_initial_delays: Flag = True
    """Whether a restored container's `startedAt` is moved back, to skip its initial delays."""
    timeout: Duration = 600
    """How much longer than expected a long restore may take. Each 100 MiB of the snapshot adds a
    second.
    """


class SleepSettings(msgspec.Struct, frozen=True):
    turn: Duration = 5
    """How long a waking container waits for a full GPU before a busy one must give way."""
    wake_timeout: Duration = 300
    """How long a waking container may wait for room in all. It is then restarted."""


class ResumeSettings(msgspec.Struct, frozen=True):
    wait: Duration = 900
    """How long a pod may wait for its save to be made and fetched. It then starts cold."""
    keep: Annotated[float, Rule("duration", 'a duration of at least "1m", such as "7d"', 60)] = (
        7 * 86400
    )
    """How long a save is kept if no pod goes on from it."""
    upload_rate: Annotated[
        int, Rule("size", 'a size of at least "1Mi", such as "250MB"', 1 << 20)
    ] = 100 << 20
    """What this node can upload to the shared store in a second. A save that would outlast the
    grace period at this rate is not begun.
    """


class MemorySettings(msgspec.Struct, frozen=True):
    loader: Flag = True
    """Whether to use the parallel loader."""
    huge_pages: Flag = True
    """Whether to load memory into huge pages."""
    read_ahead: Flag = True
    """Whether to start reading a snapshot as soon as its pod arrives on the node."""
    threads: Annotated[int, _count(0, 64)] = 0
    """How many threads load one container's memory. 0 means one for each core, and a few more while
    a disk is read.
    """
    compress: Annotated[Compress, Rule("word", "auto, always or never")] = Compress.AUTO
    """When to compress memory. `auto` does so if that makes it faster to read from this disk."""


class GpuSettings(msgspec.Struct, frozen=True):
    timeout: Duration = 300
    """How long one round of driver calls may take, such as the copy of a container's GPU memory.
    Each 100 MiB adds a second.
    """
    resident_helper: Flag = True
    """Whether to keep a helper process ready for driver calls, so that a GPU pod does not wait for
    Python to start. The idle helper does not keep the driver open.
    """
    custom_storage: Flag = True
    """Whether GPU memory moves straight between the GPU and the snapshot, with driver 615 or later.
    If that fails once, it goes through the processes' own memory until the driver is changed.
    """
    max_loan: Annotated[
        Floor, Rule("floor", 'a size such as "200Gi", a share such as "50%", or "0"')
    ] = Floor(share=0.5)
    """The most RAM that all containers together may have beyond their memory limits, while it holds
    a copy of their GPU memory. It is a size, or a percentage of the node's RAM.
    """
    driver_root: Annotated[str, _path('an absolute path, or "" to search the usual places', "")] = (
        ""
    )
    """The directory that holds NVIDIA's driver. If it is empty, warmpod searches the usual places.
    """


class Settings(msgspec.Struct, frozen=True):
    listen: Socket = "/run/warmpod/cri.sock"
    """The socket on which the proxy receives the kubelet's calls."""
    containerd: Socket = "/run/containerd/containerd.sock"
    """containerd's socket. `warmpod install` sets it."""
    state_dir: Annotated[str, Rule("folder", _FOLDER, most=1024)] = "/var/lib/warmpod"
    """The directory for snapshots, runtime wrappers and the node's secret. Use fast local storage
    that is not mounted `noexec`.
    """
    # It holds sockets, whose whole paths must fit in 107 bytes.
    run_dir: Annotated[str, Rule("folder", f"{_FOLDER}, up to 90 bytes", most=90)] = "/run/warmpod"
    """The directory for the state of running containers. Nothing but a reboot may empty it."""
    runtimes: Annotated[
        tuple[str, ...], Rule("runtimes", 'a list of differently named programs, such as ["runc"]')
    ] = ("runc",)
    """The runtimes to wrap, spelled as in containerd's `BinaryName`. `warmpod install` adds the
    runtimes that it finds.
    """
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Rule("word", "one of debug, info, warning, error"),
    ] = "info"
    """The least severe messages that the proxy logs."""
    log_format: Annotated[Literal["text", "json"], Rule("word", "one of text, json")] = "text"
    """With `json`, each line of the log is an object."""
    metrics: Metrics = Metrics()
    kubernetes: Kubernetes = Kubernetes()
    store: StoreSettings = StoreSettings()
    security: Security = Security()
    capture: CaptureSettings = CaptureSettings()
    restore: RestoreSettings = RestoreSettings()
    sleep: SleepSettings = SleepSettings()
    resume: ResumeSettings = ResumeSettings()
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
    def checksums_dir(self) -> str:
        return os.path.join(self.state_dir, "checksums")

    @property
    def containers_dir(self) -> str:
        return os.path.join(self.run_dir, "containers")

    @property
    def gpu_socket(self) -> str:
        # The number is that of the helper's protocol: two releases can run during an upgrade.
        return os.path.join(self.run_dir, "gpu-3.sock")

    @property
    def gpu_copy_lock(self) -> str:
        return os.path.join(self.run_dir, "gpu-copy.lock")

    @property
    def copy_for_wrappers(self) -> str:
        """The file from which a runtime wrapper reads these settings when it has no plan."""
        return os.path.join(self.state_dir, "settings.json")

    @property
    def tools_dir(self) -> str:
        return os.path.join(self.state_dir, "tools")

    def wrapper_for(self, runtime: str) -> str:
        return os.path.join(self.state_dir, "bin", os.path.basename(runtime))
