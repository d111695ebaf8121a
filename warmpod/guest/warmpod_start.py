"""Starts the agent, once. A .pth file imports this, and so does our sitecustomize.

Any Python may run this, 2.7 included, so it keeps to old syntax and must never raise.
"""

import os
import sys

if sys.version_info >= (3, 7):  # noqa: UP036
    try:  # noqa: SIM105
        __import__("warmpod_agent").start(os.path.dirname(os.path.dirname(__file__)))
    except Exception:  # noqa: BLE001 - the program matters more than the agent
        pass
