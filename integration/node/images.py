"""Container images, written as archives that `ctr images import` reads."""

import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import tarfile
import urllib.request

from integration.node import debian, software
from integration.node.cache import cached
from integration.node.paths import REPO

PAUSE = "warmpod.test/pause:latest"
PYTHON = "warmpod.test/python:latest"
MODEL_SERVER = "warmpod.test/model-server:latest"
SERVERS = "warmpod.test/servers:latest"
ARCHIVE = "image.tar"

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]
SITE = "usr/local/lib/python3.11/dist-packages"
TORCH = "torch==2.13.0"
MODEL_PACKAGES = [TORCH, "transformers>=5,<6", "fastapi", "uvicorn"]
SERVER_PACKAGES = [
    "caddy",
    "etcd-server",
    "gunicorn",
    "nginx-light",
    "nodejs",
    "python3-grpcio",
    "redis-server",
    "tomcat10",
]


def write(archive, tag, roots, command, env=()):
    """One layer for each folder in `roots`."""
    layers, digests = [], []
    with tarfile.open(archive, "w") as image:
        for index, root in enumerate(roots):
            layer = archive.with_name(f"layer{index}.tar")
            subprocess.run(["tar", "-C", root, "--exclude=./dev/*", "-cf", layer, "."], check=True)
            digests.append(f"sha256:{_sha256(layer)}")
            layers.append(layer.name)
            image.add(layer, layer.name)
            layer.unlink()
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Cmd": command, "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", *env]},
            "rootfs": {"type": "layers", "diff_ids": digests},
        }
        manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": layers}]
        for name, document in (("config.json", config), ("manifest.json", manifest)):
            data = json.dumps(document).encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            image.addfile(entry, io.BytesIO(data))


def _sha256(path):
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def pause():
    def build(folder):
        (folder / "root").mkdir()
        shutil.copy(software.root_filesystem() / "usr/bin/busybox", folder / "root")
        write(folder / ARCHIVE, PAUSE, [folder / "root"], ["/busybox", "sleep", "infinity"])

    return cached("image-pause", PAUSE, build) / ARCHIVE


def python():
    def build(folder):
        write(folder / ARCHIVE, PYTHON, [debian.bookworm()], ["python3"])

    return cached("image-python", PYTHON, build) / ARCHIVE


def servers():
    """Servers that nobody here wrote, as Debian ships them."""

    def build(folder):
        debian.bootstrap(folder / "root", "bookworm", "apt", SERVER_PACKAGES)
        write(folder / ARCHIVE, SERVERS, [folder / "root"], ["sh"])
        shutil.rmtree(folder / "root")

    return cached("image-servers", SERVER_PACKAGES, build) / ARCHIVE


def model_server():
    server = REPO / "integration/workloads/model_server.py"

    def install(folder):
        shutil.copytree(
            debian.bookworm(), folder, symlinks=True, dirs_exist_ok=True, ignore=_no_dev
        )
        debian.pip("install", "3.11", "--no-compile", "--target", folder / SITE, *MODEL_PACKAGES)
        # A cold start that compiles its imports would flatter every ratio. The status is ignored
        # because some packages ship files in a newer syntax, which they never import here.
        debian.chroot(folder, "sh", "-c", f"python3 -m compileall -qq /{SITE} || true")

    def build(folder):
        (folder / "app").mkdir()
        shutil.copy(server, folder / "app")
        roots = [cached("model-server-root", MODEL_PACKAGES, install), folder / "app"]
        write(folder / ARCHIVE, MODEL_SERVER, roots, ["python3", f"/{server.name}"])

    return cached("image-model-server", (MODEL_PACKAGES, server.read_text()), build) / ARCHIVE


def _no_dev(folder, names):
    return names if folder == str(debian.bookworm() / "dev") else []


def model():
    """The weights. Pods mount them as a volume, as they would from a claim."""
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")

    def download(folder):
        for name in MODEL_FILES:
            url = f"{hub}/{MODEL}/resolve/main/{name}"
            with (
                urllib.request.urlopen(url, timeout=300) as reply,
                open(folder / name, "wb") as out,
            ):
                shutil.copyfileobj(reply, out)
                if reply.length:
                    raise SystemExit(f"The download of {url} was cut short. Run the command again.")

    return cached("model", (MODEL, MODEL_FILES), download)
