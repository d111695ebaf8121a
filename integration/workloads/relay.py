"""A sidecar that passes requests on to the server on port 8200, and is ready when that is."""

import json
from urllib.request import urlopen

from serve import serve


def _ask(route):
    with urlopen(f"http://127.0.0.1:8200/{route}", timeout=1) as reply:
        return json.load(reply)


def health():
    return _ask("health")


def birth():
    return _ask("birth")


serve(health, birth)
