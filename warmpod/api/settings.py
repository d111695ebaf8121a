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
    """Disk space to leave free: a size, or a share of the disk."""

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
    # "" turns off both the metrics and the health endpoint.
    listen: Annotated[
        str, Rule("address", 'an address and a port, such as "127.0.0.1:9478", or ""')
    ] = "127.0.0.1:9478"


class Kubernetes(msgspec.Struct, frozen=True):
    # None means the kubelet's own, wherever its installer put it.
    kubeconfig: Annotated[str | None, _path('an absolute path, or "" for no API server', "")] = None


class StoreSettings(msgspec.Struct, frozen=True):
    min_free: Annotated[
        Floor, Rule("floor", 'a size such as "200Gi", or a share such as "20%"')
    ] = Floor(share=0.2)
    # A bare 200 is more likely a missing unit than 200 bytes, and would empty the store.
    max_size: Annotated[
        int,
        Rule("size", 'a size of at least "1Mi", such as "500Gi", or "none"', 1 << 20, off="none"),
    ] = 0
    expire_after: Annotated[
        float, Rule("duration", 'a duration such as "30d", or "never"', 1, off="never")
    ] = 30 * 86400
    shared: Annotated[
        str,
        Rule(
            "store",
            "a folder's absolute path, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX,"
            ' az://CONTAINER/PREFIX, oci://REGISTRY/REPOSITORY, or ""',
            off="",
        ),
    ] = ""
    endpoint: Annotated[str, Rule("url", 'an http:// or https:// URL, or ""', off="")] = ""
    region: Annotated[str, Rule("word", 'a region such as "eu-west-1", or ""', most=64)] = ""
    registries: Annotated[
        tuple[str, ...], Rule("registries", 'a list of hosts, such as ["registry.example:5000"]')
    ] = ()
    timeout: Duration = 3
    lease: Duration = 60
    retention_check: Duration = 120


class Security(msgspec.Struct, frozen=True):
    key_file: Annotated[str, _path("an absolute path")] = "/etc/warmpod/cluster.key"
    encrypt: Flag = True
    trusted_keys: Annotated[
        tuple[str, ...], Rule("keys", "a list of keys, each as `warmpod key public` prints it")
    ] = ()


class CaptureSettings(msgspec.Struct, frozen=True):
    ready_timeout: Duration = 1800
    dump_timeout: Duration = 1800
    concurrency: Annotated[int, _count(1, 64)] = 2
    trial: Flag = True


class RestoreSettings(msgspec.Struct, frozen=True):
    concurrency: Annotated[int, _count(1, 64)] = 4
    queue: Annotated[int, _count(0, 1000)] = 64
    skip_initial_delays: Flag = True
    timeout: Duration = 600


class SleepSettings(msgspec.Struct, frozen=True):
    turn: Duration = 5
    wake_timeout: Duration = 300


class MemorySettings(msgspec.Struct, frozen=True):
    loader: Flag = True
    huge_pages: Flag = True
    read_ahead: Flag = True
    # 0 means one for each core, and a few more while a disk is read.
    threads: Annotated[int, _count(0, 64)] = 0
    compress: Annotated[Compress, Rule("word", "auto, always or never")] = Compress.AUTO


class GpuSettings(msgspec.Struct, frozen=True):
    timeout: Duration = 300
    resident_helper: Flag = True
    custom_storage: Flag = False
    driver_root: Annotated[str, _path('an absolute path, or "" to search the usual places', "")] = (
        ""
    )


class Settings(msgspec.Struct, frozen=True):
    listen: Socket = "/run/warmpod/cri.sock"
    containerd: Socket = "/run/containerd/containerd.sock"
    state_dir: Annotated[str, Rule("folder", _FOLDER, most=1024)] = "/var/lib/warmpod"
    # It holds sockets, whose whole paths must fit in 107 bytes.
    run_dir: Annotated[str, Rule("folder", f"{_FOLDER}, up to 90 bytes", most=90)] = "/run/warmpod"
    runtimes: Annotated[
        tuple[str, ...], Rule("runtimes", 'a list of differently named programs, such as ["runc"]')
    ] = ("runc",)
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Rule("word", "one of debug, info, warning, error"),
    ] = "info"
    log_format: Annotated[Literal["text", "json"], Rule("word", "one of text, json")] = "text"
    metrics: Metrics = Metrics()
    kubernetes: Kubernetes = Kubernetes()
    store: StoreSettings = StoreSettings()
    security: Security = Security()
    capture: CaptureSettings = CaptureSettings()
    restore: RestoreSettings = RestoreSettings()
    sleep: SleepSettings = SleepSettings()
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
