"""Start warmpod's agent, then run the image's own sitecustomize.

Any Python may run this, 2.7 included, so it keeps to old syntax and must never raise.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_self = sys.modules[__name__]

__import__("warmpod_start")

sys.path[:] = [_entry for _entry in sys.path if _entry != _here]
del sys.modules[__name__]
try:
    __import__("sitecustomize")
except ImportError as _error:
    sys.modules["sitecustomize"] = _self
    if "sitecustomize" not in str(_error):
        raise
