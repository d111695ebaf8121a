"""A capture on demand: what the command asks of the proxy, and the proxy of the shim."""

import msgspec

from warmpod.lifecycle.plan import CaptureOptions

# A call of warmpod's own on the CRI socket. It is answered with an Outcome, and both are JSON.
METHOD = "/warmpod.v1.Node/Capture"


class CaptureRequest(msgspec.Struct, frozen=True):
    # NAMESPACE/NAME.
    pod: str
    container: str = ""
    name: str = ""


class Demand(msgspec.Struct, frozen=True):
    capture: CaptureOptions
    name: str = ""
