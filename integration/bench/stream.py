"""A restore onto a node that has nothing, over a link of a fixed rate."""

import json
import os
import struct
import tempfile
from pathlib import Path

from integration import cluster, expect, model, servers, sharing, timing
from integration.bench.bulk import MEBIBYTES, TOUCH
from integration.bench.running import by_turns, inside, start, warm_memory
from integration.node import debian, images, paths
from integration.node.cache import cached

RATE = 250e6
_STREAMER = ["runai-model-streamer==0.18.0", "runai-model-streamer-s3==0.18.0"]
_TENSOR = 32 << 20


def stream(namespace, record):
    model.load()
    with (
        tempfile.TemporaryDirectory(dir=paths.CACHE) as folder,
        sharing.s3(Path(folder)) as server,
        cluster.with_store(shared=f"s3://{servers.BUCKET}/stream"),
    ):
        source = expect.captured(namespace.start(cluster.template("bulk", str(MEBIBYTES))))
        source.event("SnapshotShared", timeout=120)
        source.delete()
        # Its cold start makes its bytes up, and is quicker than any download.
        naming = {"warmpod.io/from": namespace.snapshots()[0]["id"]}
        replica = cluster.template("bulk", str(MEBIBYTES), annotations=naming)
        weights = _upload_weights(server)

        def clear():
            if namespace.snapshots():
                sharing.forget_locally(namespace)
            os.sync()
            warm_memory(5 << 30)

        with sharing.linked(server, RATE) as link:
            timed, cold = {"url": TOUCH, "since": timing.SANDBOX}, _streamer(weights, link.address)
            variants = {
                "wire": lambda: float(inside("wire.py", servers.BUCKET, "stream/blobs/")),
                "streamer": lambda: start(namespace, cold, **timed),
                "warmpod": lambda: start(namespace, replica, "SnapshotRestored", **timed),
            }
            median = record(by_turns(variants, clear))
    share, ratio = median["wire"] / median["warmpod"], median["warmpod"] / median["streamer"]
    yield f"{share:.0%} of the rate of a plain download (at least 85%)", share >= 0.85
    yield f"{ratio:.2f} times as long as the streamer (at most 1)", ratio <= 1


def _upload_weights(server):
    starts = range(0, MEBIBYTES << 20, _TENSOR)
    tensors = {
        f"layer-{at}": {"dtype": "U8", "shape": [_TENSOR], "data_offsets": [at, at + _TENSOR]}
        for at in starts
    }
    header = json.dumps(tensors).encode()
    with tempfile.TemporaryFile(dir=paths.CACHE) as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.writelines(os.urandom(_TENSOR) for _ in starts)
        file.seek(0)
        with cluster.in_network():
            server.client.upload_fileobj(file, servers.BUCKET, "model.safetensors")
    return f"s3://{servers.BUCKET}/model.safetensors"


def _streamer(weights, address):
    """It runs in the model server's image, which has torch."""

    def install(folder):
        debian.pip("install", "3.11", "--target", folder, "--no-deps", *_STREAMER)
        debian.pip("install", "3.11", "--target", folder, "boto3", "humanize")

    cached("streamer", _STREAMER, install)
    env = servers.AWS | {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        "RUNAI_STREAMER_MEMORY_LIMIT": "-1",
        "PYTHONPATH": "/streamer",
    }
    volumes = [("/streamer", cluster.host_path(f"{paths.INSIDE_SOFTWARE}/streamer"))]
    return cluster.template(
        "streamer", weights, annotations={}, env=env, volumes=volumes, image=images.MODEL_SERVER
    )
