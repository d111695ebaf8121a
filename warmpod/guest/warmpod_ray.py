"""Keeps the Ray instance that `ray.init()` starts on loopback, as Ray does itself on macOS.

Ray tells each new worker the address that it started with. In a restored pod that would be the
source pod's, and a worker that had died could not be replaced.
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MODULE = "ray._private.node"
_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# These place their workers by the pod's address.
_ENGINES = ("vllm", "sglang")


def adjust(module: Any) -> None:
    if not (hasattr(module, "Node") and hasattr(module, "ray_constants")):
        return
    real = module.Node.__init__

    @functools.wraps(real)
    def __init__(node: Any, *arguments: Any, **named: Any) -> None:
        address = getattr(named.get("ray_params"), "node_ip_address", "unknown")
        is_chosen = _VARIABLE in os.environ or address is not None
        if named.get("ray_init_cluster") and not is_chosen and not sys.modules.keys() & _ENGINES:
            os.environ[_VARIABLE] = "0"
            module.ray_constants.ENABLE_RAY_CLUSTER = False
        real(node, *arguments, **named)

    module.Node.__init__ = __init__
