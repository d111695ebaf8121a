"""Descriptions of the requests that tell whether a container is up."""

from enum import Enum

import msgspec


class Protocol(Enum):
    HTTP = "http"
    HTTPS = "https"
    TCP = "tcp"
    GRPC = "grpc"
    EXEC = "exec"
    # The command is a module and a function in it.
    PYTHON = "python"
    CONTROL_DIR = "control-dir"
    # Nothing is sent. A program that has no probe may take any connection for a peer's.
    PORT = "port"


class Probe(msgspec.Struct, frozen=True):
    """There is no host field: a probe reaches its own pod and nothing else."""

    protocol: Protocol
    port: int = 0
    # For gRPC, the service's name.
    path: str = ""
    method: str = "GET"
    headers: tuple[tuple[str, str], ...] = ()
    body: str = ""
    command: tuple[str, ...] = ()
    timeout: float = 5

    def __str__(self) -> str:
        if self.protocol is Protocol.PORT:
            return "the wait for a declared port"
        if self.port:
            return f"{self.protocol.value}://:{self.port}{self.path.partition('?')[0]}"
        if self.protocol is Protocol.PYTHON:
            return ":".join(self.command)
        return "the command" if self.command else self.protocol.value


class Schedule(msgspec.Struct, frozen=True):
    """One of a container's probes, and when the kubelet sends it. Times are in seconds."""

    # The field of the container's spec, such as startupProbe.
    field: str
    # None if warmpod cannot send it.
    probe: Probe | None
    delay: int = 0
    period: int = 10
    successes: int = 1

    @property
    def holds_readiness(self) -> bool:
        return self.field != "livenessProbe"

    @property
    def can_kill(self) -> bool:
        return self.field != "readinessProbe"


def ready_delay(schedules: tuple[Schedule, ...]) -> int:
    """The kubelet takes no container for ready sooner than this after its start."""
    return max((schedule.delay for schedule in schedules if schedule.holds_readiness), default=0)


def period_costs(schedules: tuple[Schedule, ...]) -> dict[str, str]:
    """By the probe's field: a sentence on each period that can keep a restored pod waiting."""
    return {
        s.field: f"{s.field}.periodSeconds is {s.period}, so Ready can come up to"
        f" {s.period * s.successes} s after a restore."
        for s in schedules
        if s.holds_readiness and s.period * s.successes > 1
    }
