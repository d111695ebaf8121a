"""Two nodes' settings, with one cluster key, and snapshots to send between them."""

import os
import random
import time
from pathlib import Path

from warmpod.api.settings import Floor, Settings
from warmpod.snapshot.host import Host
from warmpod.snapshot.manifest import Manifest
from warmpod.store.local import Store
from warmpod.transfer import crypto, refs

HOST = Host("x86_64", ("avx2", "sse2"), "6.8.0", "4.2")
SECRET = b"hunter2-in-memory"
MIB = 1 << 20


def nodes(top, shared=""):
    key_file = str(top / "cluster.key")
    crypto.save(key_file, [crypto.new()])
    return [
        Settings().changed(
            state_dir=str(top / name),
            run_dir=str(top / name / "run"),
            containerd=str(top / "no.sock"),
            store_min_free=Floor(),
            store_shared=shared,
            security_key_file=key_file,
        )
        for name in ("a", "b")
    ]


def capture(settings, size=5 * MIB + 7, namespace="prod", image="llm:1", **fields):
    key = {"namespace": namespace, "container": "server", "image": image}
    facts = {"created": time.time(), "owner": "uid-1", "hint": "h", "portable_key": key, **fields}
    manifest = Manifest(
        donor="llm-0",
        image=image,
        key=key,
        cold_start_seconds=60,
        pause_seconds=2,
        **{"host": HOST} | facts,
    )
    store = Store(settings.store_dir)
    with store.staging() as staged:
        for folder in (staged.images, staged.memory):
            os.mkdir(folder)
        Path(staged.images, "pstree.img").write_bytes(b"tree")
        Path(staged.images, "empty.img").touch()
        Path(staged.inputs).write_bytes(b"\x80")
        Path(staged.memory_map).write_bytes(b"map")
        Path(staged.pack(1)).write_bytes(SECRET + random.Random(size).randbytes(size))
        return store.publish(staged, manifest, image.replace(":", "-"))


def ref_of(found):
    return refs.of(found.manifest)[0]


def content(found):
    names = [*found.layout.present(), "manifest.json"]
    return {name: Path(found.layout.path, name).read_bytes() for name in names}


def unwatched(_done, _total):
    pass
