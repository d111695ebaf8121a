"""Other people's servers, unedited, asleep on disk and awake."""

import pytest

from integration import cluster, model, sleeping
from integration.engines.test_vllm import template as vllm_template
from integration.others.test_others import JUPYTER, SLOW, ask_ollama, ollama_template, server
from integration.sleeping import asleep, stays

DISK = sleeping.annotations("3s", "disk")
# It starts a cell, and leaves as a closed browser tab would.
RUN_CELL = """
import sys
from jupyter_client import BlockingKernelClient, find_connection_file
client = BlockingKernelClient(connection_file=find_connection_file())
client.load_connection_file()
client.start_channels()
client.execute("pass", reply=True, timeout=30)
client.execute(sys.argv[1])
client.get_iopub_msg(timeout=30)
"""
CELL = """
import time
end = time.thread_time() + 8
while time.thread_time() < end:
    pass
print("the cell finished with", kept, file=open("/proc/1/fd/1", "w"), flush=True)
"""


def answers_after_a_sleep(pod, ask, seconds):
    before = ask(pod.ready(timeout=SLOW))
    stays(asleep(pod), "Asleep", seconds)

    assert ask(pod) == before

    assert "Cause: traffic on port 8000" in sleeping.latest(pod, "Awake")["message"]
    assert (ask(pod), pod.restarts) == (before, 0)
    assert not [event for event in pod.events() if event["type"] == "Warning"]


def test_gunicorn_keeps_its_worker_past_its_timeout(namespace):
    command = "gunicorn --bind=0.0.0.0:8000 --chdir=/app/apps flask_app:app"
    pod = namespace.start(server("gunicorn", command, "/health", annotations=DISK))

    answers_after_a_sleep(pod, lambda pod: pod.get("/worker"), 34)


@pytest.mark.parametrize("name", ["Ollama", "vLLM"])
def test_language_model_gives_the_same_answer(namespace, name):
    if name == "Ollama":
        pod, ask = ollama_template(annotations=DISK), ask_ollama
    else:
        pod, ask = vllm_template("vllm", annotations=DISK), model.complete

    answers_after_a_sleep(namespace.start(pod), ask, 12)


def test_jupyterlab_finishes_a_running_cell_and_keeps_its_variables(namespace):
    lab = server("jupyterlab", JUPYTER, "/api", env={"JUPYTER_TOKEN": "given"}, annotations=DISK)
    pod = namespace.start(lab).ready(timeout=SLOW)
    with pytest.raises(RuntimeError, match="gave 201"):
        pod.get("/api/kernels?token=given", document={})
    pod.execute("python3", "-c", RUN_CELL, "kept = 42")

    asleep(pod).execute("python3", "-c", RUN_CELL, CELL)

    stays(pod, "Running", 6)
    cluster.wait_for(lambda: "the cell finished with 42" in pod.logs(), pod.story)
    answers_after_a_sleep(pod, lambda pod: len(pod.get("/api/kernels?token=given")), 5)
