"""Compare the files that the kubelet writes for each pod, less what always differs between pods."""

import os
import re
from collections.abc import Sequence

from warmpod.linux import atomicfile
from warmpod.linux.syscalls import closing, open_in_root, through
from warmpod.snapshot import checksums
from warmpod.snapshot.volumes import Volume, VolumeKind

# A line of a downward API file that lists labels or annotations. Kubernetes and network plugins
# set the keys that are left out.
_CHOSEN = re.compile(
    rb"(?!pod-template-hash=|controller-revision-hash=|kubernetes\.io/config\."
    rb'|(kubectl\.kubernetes\.io|k8s\.ovn\.org|warmpod\.io|[^=/]*\bcni\b[^=/]*)/)[^=]+=".*"'
)


def checksum(volume: Volume, path: str, addresses: Sequence[str]) -> str:
    with closing(os.open(volume.source, os.O_PATH)) as root:
        place = os.dup(root) if path == "." else open_in_root(root, path, os.O_PATH)
        with closing(place):
            lines = atomicfile.read_bytes(through(place)).splitlines()
    if volume.kind is VolumeKind.CONFIG:
        return checksums.of_bytes(b"\n".join(filter(_CHOSEN.fullmatch, lines)))
    # The kubelet puts the pod's own name in /etc/hosts, after each of its addresses.
    skipped = (b"#", *(f"{address}\t".encode() for address in addresses))
    return checksums.of_bytes(b"\n".join(line for line in lines if not line.startswith(skipped)))
