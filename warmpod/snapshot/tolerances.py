"""The fields of a fingerprint that may differ, because start-up never looked at them."""

import math
from collections.abc import Mapping

from warmpod.snapshot.fingerprint import FILE, MEMORY_LIMIT, OOM_SCORE, Key, portable_digest
from warmpod.snapshot.manifest import Manifest, Tolerances


def allows(
    leeway: Tolerances, field: str, ours: Mapping[str, str], theirs: Mapping[str, str]
) -> bool:
    """`theirs` is the snapshot's fingerprint, and `field` is one in which `ours` differs."""
    if field == OOM_SCORE:
        return field in ours and field in theirs
    if field == MEMORY_LIMIT:
        return leeway.memory_limit and _bytes(ours.get(field)) >= _bytes(theirs.get(field))
    if field in leeway.unread:
        return field in ours
    if not field.startswith(FILE) or field in theirs:
        return False
    path, missed = field.removeprefix(FILE), leeway.misses.split("/")
    below = [path[len(top) + 1 :] for top in leeway.unlisted if path.startswith(f"{top}/")]
    return bool(below) and not any(name in missed for rest in below for name in rest.split("/"))


def rigid(key: Key) -> Key:
    """The fields that are equal in all the fingerprints that one snapshot can fit."""
    return {n: v for n, v in key.items() if n != MEMORY_LIMIT and not n.startswith(FILE)}


def folder(manifest: Manifest, secret: bytes) -> str:
    """For a snapshot from elsewhere. No pod has the exact fingerprint of a promoted one."""
    key = manifest.portable_key
    return portable_digest(rigid(key) if manifest.promoted_from else key, secret)


def oom_score(manifest: Manifest) -> int | None:
    """Earlier releases kept it in the fingerprint."""
    if manifest.oom_score is None and OOM_SCORE in manifest.key:
        return int(manifest.key[OOM_SCORE])
    return manifest.oom_score


def _bytes(limit: str | None) -> float:
    return int(limit) if limit and limit.isdigit() and int(limit) else math.inf
