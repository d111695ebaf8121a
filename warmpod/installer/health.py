"""Whether the node's parts work together. Each check raises with what is wrong."""

import http.client
import time
from collections.abc import Callable, Iterable
from contextlib import closing

from warmpod.api.errors import WarmpodError
from warmpod.api.settings import Settings
from warmpod.cri_proxy.serving import handlers
from warmpod.installer import cri, systemd

# The kubelet lists sandboxes every second.
_LISTING_WAIT = 4
_STEADY = 3


def wait(check: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            check()
            return
        except WarmpodError as error:
            if time.monotonic() > deadline:
                raise WarmpodError(f"after {seconds:.0f} s, {error.detail}") from None
        time.sleep(0.3)


def require_runtime(socket: str, conditions: frozenset[str]) -> None:
    if lost := conditions - cri.conditions(socket):
        raise WarmpodError(f"containerd no longer reports {', '.join(sorted(lost))}")


def require_handlers(settings: Settings, names: Iterable[str]) -> None:
    """Check the handlers by the rule that the proxy applies to each annotated pod."""
    status = cri.status(settings.containerd)
    for name in names:
        handlers.routed(name, status, settings)


def is_called(listen: str) -> bool:
    first, deadline = cri.about(listen).listings, time.monotonic() + _LISTING_WAIT
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if cri.about(listen).listings > first:
            return True
    return False


def require_called(listen: str) -> None:
    if not is_called(listen):
        raise WarmpodError(f"the kubelet does not call {listen}")


def says_healthy(address: tuple[str, int]) -> bool:
    """Ask the kubelet's /healthz, which it serves only once its runtime has answered."""
    with closing(http.client.HTTPConnection(*address, timeout=5)) as client:
        try:
            client.request("GET", "/healthz")
            return client.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False


def require_kubelet(unit: str, address: tuple[str, int] | None) -> None:
    """The unit is read twice, because a kubelet in a crash loop is active now and then."""
    before = systemd.unit(unit)
    if address and not says_healthy(address):
        raise WarmpodError(f"{unit} does not report healthy on port {address[1]}")
    time.sleep(_STEADY)
    if not before.is_active or systemd.unit(unit) != before:
        raise WarmpodError(f"{unit} does not stay up")
