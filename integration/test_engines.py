"""Real inference programs, on the CPU."""

import pytest

from integration import cluster, expect, model
from integration.cluster import host_path, template
from integration.node import engines, images, paths


@pytest.mark.slow
def test_all_reduce_is_right_after_a_restore(namespace):
    model.load()
    launcher = ["python3", "-B", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    # The second rank waits in C code, where the agent cannot reach it.
    accepting = {**cluster.AUTO, "warmpod.io/accept": "random-state"}
    command = [*launcher, "/app/ranks.py"]
    pod = template("", image=images.MODEL_SERVER, command=command, annotations=accepting)

    donor, replica = expect.cloned(namespace, pod)

    answer = replica.get("/all_reduce?factor=3")
    assert answer["total"] == [3 * (a + b) for a, b in zip(*answer["parts"], strict=True)]
    assert answer["parts"][0] != answer["parts"][1]
    assert answer == donor.get("/all_reduce?factor=3")


@pytest.mark.slow
def test_llama_cpp_answers_as_its_donor_does(namespace):
    volumes = [
        (place, host_path(f"{paths.INSIDE_SOFTWARE}/{folder.name}"))
        for place, folder in (("/llama", engines.llama_cpp()), ("/model", engines.gguf_model()))
    ]
    command = "/llama/bin/llama-server -m /model/model.gguf -c 512 --host 0.0.0.0 --port 8000"
    pod = template("", command=command.split(), volumes=volumes)
    donor = expect.captured(namespace.start(pod))

    replica = expect.restored(namespace.start(pod))

    assert "Paris" in (text := model.complete(replica))
    assert text == model.complete(donor)


def test_api_server_accepts_every_example():
    folder = f"{paths.INSIDE_REPO}/configs/examples"

    accepted = cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", folder)

    assert len(accepted.splitlines()) == len(list(cluster.path(folder).iterdir())) == 9
