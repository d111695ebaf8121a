"""Other people's servers, unedited and with the one annotation. It prints the manual's table."""

import json
import time

import pytest

from integration import cluster, expect, model
from integration.cluster import AUTO, field, host_path, template
from integration.engines.test_vllm import template as vllm_template
from integration.node import engines, images, packaged, paths
from integration.test_servers import TOMCAT
from integration.workloads import clones

# No server calls its makers, or looks for a cloud.
QUIET = {
    "DO_NOT_TRACK": "true",
    "BENTOML_DO_NOT_TRACK": "True",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OLLAMA_NO_CLOUD": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
EXPRESS = "require('express')().get('/', (_, reply) => reply.send('hello')).listen(8000)"
JUPYTER = "jupyter lab --ip=0.0.0.0 --port=8000 --allow-root --no-browser --notebook-dir=/tmp"
SLOW = 300


@pytest.fixture(scope="module")
def table():
    rows = []
    yield rows
    print("\n| Server | Cold | Restored |\n|---|---|---|", *rows, sep="\n")


@pytest.fixture
def compared(namespace, table):
    def timed(pod):
        began = time.monotonic()
        return namespace.create(pod).ready(timeout=SLOW), time.monotonic() - began

    def compared(name, pod, ask):
        """A restored pod, which answers as a cold one does. Only one pod runs at a time."""
        plain, cold = timed({**pod, "metadata": {}})
        answer = ask(plain)
        plain.delete()
        source = namespace.start(pod)
        source.event(*expect.CAPTURE_ENDED, timeout=SLOW)
        expect.without_warning(expect.captured(source)).delete()
        restored, warm = timed(pod)
        assert ask(expect.without_warning(expect.restored(restored))) == answer
        table.append(f"| {name} | {cold:.1f} s | {warm:.1f} s |")
        return restored, answer

    return compared


def server(name, command, probe, port=8000, env=(), **more):
    cluster.ensure_image(packaged.tag(name), packaged.image(name))
    ready = {"httpGet": {"path": probe, "port": port}, "periodSeconds": 1}
    about = {"image": packaged.tag(name), "env": QUIET | dict(env), "readinessProbe": ready}
    return template("", command=command.split(), **about, **more)


def software(folder):
    return host_path(f"{paths.INSIDE_SOFTWARE}/{folder.name}")


def test_kserve(compared):
    pod = server("kserve", "python3 /app/apps/kserve_model.py", "/v1/models/doubler", 8080)

    def ask(pod):
        return pod.get("/v1/models/doubler:predict", port=8080, document={"instances": [21]})

    assert compared("KServe", pod, ask)[1] == {"predictions": [42]}


def test_mlflow_with_a_registry_and_a_moved_alias(namespace, compared):
    flags = "--host=0.0.0.0 --port=8000 --workers=1 --backend-store-uri=sqlite:////tmp/mlflow.db"
    hosts = {"MLFLOW_SERVER_ALLOWED_HOSTS": "*", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    own = {"MLFLOW_TRACKING_URI": "http://127.0.0.1:8000", **hosts}
    registry = server("mlflow", f"mlflow server {flags}", "/health", env=own, annotations={})
    registry = namespace.start(registry).ready(timeout=SLOW)
    registry.execute("python3", "/app/apps/register_model.py", "2")
    command = "mlflow models serve -m models:/m@champion --env-manager=local -h 0.0.0.0 -p 8000"
    found = {"MLFLOW_TRACKING_URI": f"http://{registry.addresses[0]}:8000"}
    pod = server("mlflow", command, "/ping", env=found)

    def ask(pod):
        return round(pod.get("/invocations", document={"inputs": [[21]]})["predictions"][0])

    restored, answer = compared("MLflow", pod, ask)

    assert answer == 42
    restored.delete()
    registry.execute("python3", "/app/apps/register_model.py", "3")
    pod["metadata"]["annotations"]["kubectl.kubernetes.io/restartedAt"] = "2030-01-01T00:00:00Z"
    assert ask(namespace.start(pod).ready(timeout=SLOW)) == 63


def test_bentoml(compared):
    command = "bentoml serve bento_service:Doubler --working-dir=/app/apps --port=8000"
    pod = server("bentoml", command, "/readyz")

    def ask(pod):
        return {pod.get("/double", document={"number": 21}) for _ in range(10)}

    assert compared("BentoML", pod, ask)[1] == {42}


def test_ray_serve(compared):
    memory = [("/dev/shm", {"emptyDir": {"medium": "Memory"}})]
    limit = {"limits": {"memory": "3Gi"}}
    command = "python3 /app/apps/ray_app.py"
    pod = server("ray", command, "/?number=0", volumes=memory, resources=limit)

    restored, answer = compared("Ray Serve", pod, lambda pod: pod.get("/?number=21"))

    assert answer == {"double": 42}
    # Ray starts a new worker for a replica that has died.
    kill = 'grep -qa "^ray::.*Doubler" $p/cmdline && kill -9 ${p#/proc/}'
    restored.execute("sh", "-c", f"for p in /proc/[0-9]*; do {kill}; done; true")
    assert restored.get("/?number=4", timeout=120) == {"double": 8}


def test_gradio(compared):
    pod = server("gradio", "python3 /app/apps/gradio_app.py", "/config")

    def ask(pod):
        call = pod.get("/gradio_api/call/double", document={"data": [21]})
        return json.loads(pod.get(f"/gradio_api/call/double/{call['event_id']}").split("data:")[-1])

    assert compared("Gradio", pod, ask)[1] == [42]


def ollama_template(**more):
    script = (
        "ollama serve & until ollama list; do sleep 0.2; done;"
        " echo FROM /model/model.gguf > /tmp/Modelfile; ollama create m -f /tmp/Modelfile;"
        " ollama run m '' < /dev/null; touch /tmp/loaded; wait"
    )
    variables = {"PATH": "/ollama/bin:/usr/bin", "HOME": "/root", "OLLAMA_HOST": "0.0.0.0:8000"}
    return template(
        "",
        command=["sh", "-c", script],
        env=QUIET | variables | {"OLLAMA_KEEP_ALIVE": "-1", "OLLAMA_CONTEXT_LENGTH": "512"},
        volumes=[
            ("/ollama", software(packaged.ollama())),
            ("/model", software(engines.gguf_model())),
        ],
        readinessProbe={"exec": {"command": ["test", "-e", "/tmp/loaded"]}, "periodSeconds": 1},
        **more,
    )


def ask_ollama(pod):
    options = {"temperature": 0, "num_predict": 12}
    question = {"model": "m", "prompt": "The capital of France is", "options": options}
    return pod.get("/api/generate", document=question | {"raw": True, "stream": False})["response"]


def test_ollama(compared):
    assert "Paris" in compared("Ollama", ollama_template(), ask_ollama)[1]


def test_llama_cpp(compared):
    volumes = [
        ("/llama", software(engines.llama_cpp())),
        ("/model", software(engines.gguf_model())),
    ]
    command = "/llama/bin/llama-server -m /model/model.gguf -c 512 --host 0.0.0.0 --port 8000"

    pod = template("", command=command.split(), volumes=volumes)

    assert "Paris" in compared("llama.cpp", pod, model.complete)[1]


def test_vllm(compared):
    assert "Paris" in compared("vLLM", vllm_template("vllm"), model.complete)[1]


def test_jupyterlab_restores_only_with_a_given_token(namespace, compared):
    pod = server("jupyterlab", JUPYTER, "/api", env={"JUPYTER_TOKEN": "given"})

    def ask(pod):
        with pytest.raises(RuntimeError, match="403"):
            pod.get("/api/kernels")
        with pytest.raises(RuntimeError, match=r'gave 201: .*"python3"'):
            pod.get("/api/kernels?token=given", document={})
        return len(pod.get("/api/kernels?token=given"))

    assert compared("JupyterLab", pod, ask)[1] == 1
    expect.not_captured(namespace.start(server("jupyterlab", JUPYTER, "/api")), "JUPYTER_TOKEN")


def test_fastapi_with_sentry_and_opentelemetry_has_ids_of_its_own(namespace, compared):
    collector = namespace.start(template("clones", "peer", annotations={})).ready()
    address = f"{collector.addresses[0]}:{clones.FILES}"
    variables = {
        "POD_NAME": field("metadata.name"),
        "OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=$(POD_NAME),service.name=api",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "SENTRY_DSN": f"http://key@{address}/1",
    }
    command = "opentelemetry-instrument uvicorn traced_api:app --app-dir=/app/apps --host=0.0.0.0"
    pod = server("fastapi", command, "/double?number=0", env=variables)

    first, answer = compared("FastAPI", pod, lambda pod: pod.get("/double?number=21"))

    assert answer == 42
    second = expect.restored(namespace.start(pod))
    ours, theirs = first.get("/ids"), second.get("/ids")
    assert [name for name in ours if ours[name] == theirs[name]] == []
    assert (theirs["pod"], theirs["server"]) == (second.name, second.name)

    def has_traces():
        posted = collector.get("/answer")
        return any(path == "/v1/traces" and second.name in body for _, path, body in posted)

    cluster.wait_for(has_traces, "the restored pod's traces")


@pytest.mark.parametrize("name", ["Express", "Tomcat"])
def test_server_without_the_agent_starts_cold_with_advice_that_works(namespace, name):
    cluster.ensure_image(images.SERVERS, images.servers())
    cluster.ensure_image(packaged.tag("express"), packaged.express())
    image, command, port = {
        "Express": (packaged.tag("express"), ["node", "-e", EXPRESS], 8000),
        "Tomcat": (images.SERVERS, ["sh", "-c", TOMCAT], 8080),
    }[name]
    probe = {"httpGet": {"port": port}, "periodSeconds": 1}
    pod = template("", image=image, command=command, readinessProbe=probe)

    cold = expect.not_captured(namespace.start(pod), "random-state")

    advice = cold.event("SnapshotNotCaptured")["message"].partition("does not matter, list ")[2]
    kinds = advice.partition(" in warmpod.io/accept")[0]
    pod["metadata"]["annotations"] = {**AUTO, "warmpod.io/accept": kinds}
    expect.captured(namespace.start(pod))
    restored = expect.without_warning(expect.restored(namespace.start(pod)))
    assert restored.get("/", port=port) == cold.get("/", port=port)
