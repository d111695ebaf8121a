"""A capture on demand: what the command asks of the proxy."""

import msgspec

# A call of warmpod's own on the CRI socket. It is answered with an Outcome, and both are JSON.
METHOD = "/warmpod.v1.Node/Capture"


class CaptureRequest(msgspec.Struct, frozen=True):
    # NAMESPACE/NAME.
    pod: str
    container: str = ""
    name: str = ""
