"""The cases on stores. They run on the host, with servers on loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec

from integration import servers
from integration.bench.running import by_turns, warm_memory
from integration.node import paths
from tests.cluster_of_two import HOST, MIB, nodes
from warmpod.api.annotations import Annotations, Mode
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.lifecycle.plan import Container, Fingerprint, Pod, RestorePlan
from warmpod.linux import atomicfile
from warmpod.snapshot import checksums, fingerprint, ondisk
from warmpod.snapshot.manifest import RULES, File, Manifest
from warmpod.snapshot.ondisk import Layout, Snapshot
from warmpod.store.local import Store

_FACTS = {
    "donor": "llm-0",
    "image": "llm",
    "host": HOST,
    "cold_start_seconds": 1,
    "pause_seconds": 1,
    "rules": RULES,
}


@contextmanager
def _scratch():
    with tempfile.TemporaryDirectory(dir=paths.CACHE) as folder:
        yield Path(folder)


def _large(settings, size):
    store = Store(settings.store_dir)
    with store.staging() as staged:
        for folder in (staged.images, staged.memory):
            os.mkdir(folder)
        for number in range(size // (32 * MIB)):
            Path(staged.pack(number)).write_bytes(os.urandom(32 * MIB))
        fields = {"namespace": "prod", "container": "server"}
        return store.publish(
            staged, Manifest(created=1, key=fields, portable_key=fields, **_FACTS), "0"
        )


def _timed(command, environment):
    """Seconds, and the most bytes of memory."""
    started = time.monotonic()
    child = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    peak = 0
    while child.poll() is None:
        # The peak that wait4 reports starts from this process's own.
        words = Path(f"/proc/{child.pid}/status").read_text().partition("VmHWM:")[2].split()
        peak = int(words[0]) << 10 if words else peak
        time.sleep(0.01)
    assert child.returncode == 0, command
    return time.monotonic() - started, peak


def fetch(_, record):
    with _scratch() as top, _scratch() as data, servers.s3(data) as server:
        first, second = nodes(top)
        found, peaks = _large(first, 2 << 30), {}
        environment = os.environ | servers.AWS | {"AWS_ENDPOINT_URL": f"http://{server.address}"}
        environment.pop("AWS_CA_BUNDLE", None)

        def warmpod(settings, verb):
            (top / "config.toml").write_text(
                f'state_dir = "{settings.state_dir}"\nstore.shared = "s3://{servers.BUCKET}"\n'
                f'store.min_free = 0\nsecurity.key_file = "{settings.security.key_file}"'
            )
            command = [
                sys.executable,
                "-m",
                "warmpod.cli",
                f"--config={top}/config.toml",
                verb,
                found.id,
            ]
            seconds, peak = _timed(command, environment)
            peaks[verb] = max(peak, peaks.get(verb, 0))
            return seconds

        def rclone(*options):
            command = [servers.program("rclone"), "copy", "--config=", "--transfers=8", *options]
            command += [
                "--s3-provider=SeaweedFS",
                "--s3-env-auth",
                f"--s3-endpoint=http://{server.address}",
            ]
            return _timed([*command, f":s3:{servers.BUCKET}/blobs", second.state_dir], environment)[
                0
            ]

        def clear():
            shutil.rmtree(second.state_dir, ignore_errors=True)
            os.sync()
            warm_memory()

        warmpod(first, "push")
        variants = {
            "rclone": rclone,
            "unchecked": lambda: rclone("--ignore-checksum"),
            "warmpod": lambda: warmpod(second, "pull"),
        }
        medians = record(by_turns(variants, clear))
    share = medians["rclone"] / medians["warmpod"]
    bare = medians["unchecked"] / medians["warmpod"]
    yield (
        f"{share:.0%} of rclone's rate (80%), and {bare:.0%} of it without checksums",
        share >= 0.8,
    )
    for command, peak in peaks.items():
        yield f"{command} takes {peak >> 20} MiB of memory for 2 GiB (256)", peak < 256 * MIB


def _fields(namespace, version):
    variables = {f"env V{number}": f"hmac:{number:032x}" for number in range(60)}
    return {"namespace": namespace, "container": "server", "version": str(version), **variables}


def _fill(settings, namespaces, count):
    """Of the size of a real manifest. Syncing each, as a capture does, would take minutes."""
    store, inputs = Store(settings.store_dir), b"\x80"
    files = {f"checkpoint/image-{number}.img": File(1, "0" * 32) for number in range(100)}
    for number in range(count):
        fields = _fields(f"team-{number % namespaces}", number)
        folder = store.workload_folder(fields["namespace"], "server", fingerprint.digest(fields))
        layout = Layout(f"{folder}/{number:012x}")
        os.makedirs(layout.path)
        atomicfile.write_bytes(layout.inputs, inputs)
        with open(layout.inputs, "rb") as file:
            files["inputs.msgpack"] = File(len(inputs), checksums.of_file(file.fileno()))
        manifest = Manifest(created=number, key=fields, portable_key=fields, files=files, **_FACTS)
        ondisk.write_manifest(layout, msgspec.json.format(msgspec.json.encode(manifest)))


def lookup(_, record):
    runs = {}
    for name, namespaces in (("spread", 100), ("together", 1)):
        with _scratch() as top:
            settings = nodes(top)[0]
            _fill(settings, namespaces, 10_000)
            catalog = Catalog(settings, b"secret")
            container = Container(id="", name="server", pod=Pod("team-0", "llm-1", "1"))
            for kind, first in (("hit", 0), ("miss", 10_000)):
                for version in range(first, first + 10_000, 100):
                    fields = _fields("team-0", version)
                    workload = fingerprint.digest(fields)
                    known = Fingerprint(
                        key=fields, workload=workload, portable_key=fields, host=HOST
                    )
                    plan = RestorePlan(
                        settings=settings, container=container, fingerprint=known, snapshot=""
                    )
                    started = time.perf_counter()
                    chosen = catalog.choose(Annotations(Mode.AUTO), plan)
                    runs.setdefault(f"{kind}-{name}", []).append(time.perf_counter() - started)
                    assert isinstance(chosen, Snapshot) == (kind == "hit")
    slowest = max(record(runs).values())
    yield f"at most {slowest * 1000:.1f} ms among 10,000 snapshots (10)", slowest < 0.01
