"""Build a folder once, and again only when its recipe changes."""

import fcntl
import hashlib
import shutil
import sys
from contextlib import contextmanager

from integration.node.paths import SOFTWARE

_asked_for = set()
_allowed = []


def say(message):
    print(f"node: {message}", file=sys.stderr, flush=True)


def cached(name, recipe, build):
    """Return the folder that `build(folder)` fills. An interrupted build is never returned."""
    if _allowed and name not in _allowed:
        raise LookupError(f"{name} was not fetched before the tests: add it to downloads.py")
    _asked_for.add(name)
    SOFTWARE.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    SOFTWARE.mkdir(exist_ok=True)
    # Tests that run side by side may ask for the same folder.
    with open(SOFTWARE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _built(name, recipe, build)


def _built(name, recipe, build):
    folder = SOFTWARE / name
    stamp = SOFTWARE / f"{name}.recipe"
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()
    if folder.is_dir() and stamp.exists() and stamp.read_text() == digest:
        return folder
    say(f"building {name} (once)")
    stamp.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    build(folder)
    stamp.write_text(digest)
    return folder


def asked_for():
    """The folders that this process has needed so far."""
    return [SOFTWARE / name for name in _asked_for]


@contextmanager
def nothing_new():
    """Refuse any folder that has not been asked for yet, so a warm cache cannot hide a download."""
    _allowed[:] = _asked_for
    try:
        yield
    finally:
        _allowed.clear()
