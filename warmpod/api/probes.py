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
        if self.port:
            return f"{self.protocol.value}://:{self.port}{self.path.partition('?')[0]}"
        if self.protocol is Protocol.PYTHON:
            return ":".join(self.command)
        return "the command" if self.command else self.protocol.value
