"""Images of other people's servers, each installed from its packages and not edited."""

import shutil

from integration.node import debian, images, software
from integration.node.cache import cached

PACKAGES = {
    "kserve": ["kserve==0.21.*"],
    "mlflow": ["mlflow==3.19.*", "scikit-learn"],
    "bentoml": ["bentoml==1.4.*"],
    "ray": ["ray[serve]==2.61.*"],
    "gradio": ["gradio==6.34.*"],
    "gunicorn": ["gunicorn", "flask"],
    "jupyterlab": ["jupyterlab==4.7.*"],
    "fastapi": [
        *("fastapi", "uvicorn", "sentry-sdk", "pymongo", "psutil"),
        *("opentelemetry-distro", "opentelemetry-exporter-otlp"),
        "opentelemetry-instrumentation-fastapi",
    ],
}


def tag(name):
    return f"warmpod.test/{name}:latest"


def image(name):
    def build(folder):
        site, scripts = folder / "root" / images.SITE, folder / "root/usr/local/bin"
        debian.pip("install", "3.11", "--no-compile", "--target", site, *PACKAGES[name])
        scripts.mkdir()
        # pip wrote them for the host's Python.
        for script in (site / "bin").iterdir():
            first, _, rest = script.read_bytes().partition(b"\n")
            start = b"#!/usr/bin/python3" if first.startswith(b"#!") else first
            (scripts / script.name).write_bytes(start + b"\n" + rest)
            (scripts / script.name).chmod(0o755)
        # A wheel's data files, such as JupyterLab's pages, belong beside bin.
        for data in ("share", "etc"):
            if (site / data).is_dir():
                shutil.move(site / data, scripts.parent / data)
        debian.compile_for_bookworm(site, f"/{images.SITE}")
        images.write(
            folder / images.ARCHIVE, tag(name), [debian.bookworm(), folder / "root"], ["sh"]
        )
        shutil.rmtree(folder / "root")

    return cached(f"image-{name}", PACKAGES[name], build) / images.ARCHIVE


def express():
    def build(folder):
        debian.bootstrap(folder / "root", "bookworm", "essential", ["nodejs", "node-express"])
        images.write(folder / images.ARCHIVE, tag("express"), [folder / "root"], ["sh"])
        shutil.rmtree(folder / "root")

    return cached("image-express", "node-express", build) / images.ARCHIVE


def ollama():
    return software.from_conda("ollama", ["ollama * cpu*"])
