"""The language model server that the demo and the benchmark run."""

from integration import cluster
from integration.node import images, paths


def load():
    """Build the image and fetch the weights if they are not cached, and give them to the node."""
    images.model()
    cluster.ensure_image(images.MODEL_SERVER, images.model_server())


def template(annotations):
    container = {
        "name": "server",
        "image": images.MODEL_SERVER,
        "imagePullPolicy": "Never",
        "ports": [{"containerPort": cluster.PORT}],
        "readinessProbe": {
            "httpGet": {"path": "/health", "port": cluster.PORT},
            "periodSeconds": 1,
        },
        "volumeMounts": [{"name": "model", "mountPath": "/model", "readOnly": True}],
    }
    weights = {"name": "model", **cluster.host_path(f"{paths.INSIDE_SOFTWARE}/model")}
    spec = {"terminationGracePeriodSeconds": 1, "containers": [container], "volumes": [weights]}
    return {"metadata": {"labels": {"app": "llm"}, "annotations": annotations}, "spec": spec}


def complete(pod):
    """Through the OpenAI API, which the engines serve."""
    question = {"prompt": "The capital of France is", "max_tokens": 12, "temperature": 0}
    return pod.get("/v1/completions", document=question, timeout=120)["choices"][0]["text"]
