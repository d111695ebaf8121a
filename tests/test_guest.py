"""The guest code in a real Python, which must never be the worse for it."""

import subprocess
import sys
from pathlib import Path

import pytest

from warmpod.lifecycle.plan import ColdPlan, Container, Pod
from warmpod.lifecycle.state_dir import StateDir
from warmpod.shim.workload import agents


@pytest.fixture
def python(node, tmp_path):
    folder = StateDir(str(tmp_path))
    agents.prepare(
        folder, ColdPlan(settings=node, container=Container(id="", name="", pod=Pod("", "", "")))
    )
    (tmp_path / "image").mkdir()
    (tmp_path / "image/sitecustomize.py").write_text("print('own sitecustomize')")

    def run(code):
        environment = {"PYTHONPATH": f"{folder.guest}/python:{tmp_path}/image"}
        done = subprocess.run(
            [sys.executable, "-Bc", code], env=environment, capture_output=True, text=True
        )
        return (done.stdout + done.stderr).splitlines()

    run.guest = Path(folder.guest)
    return run


HAS_AGENT = f"import signal; print(callable(signal.getsignal({agents.SIGNAL})))"


def test_agent_starts_and_the_images_sitecustomize_runs_once(python):
    assert python(HAS_AGENT) == ["own sitecustomize", "True"]


def test_python_that_cannot_run_the_agent_starts_without_a_word(python):
    agent = python.guest / "python/warmpod_agent.py"
    agent.unlink()
    agent.write_text("syntax of another Python")

    assert python(HAS_AGENT) == ["own sitecustomize", "False"]


def test_function_that_the_agent_observes_pickles_and_does_not_bind(python):
    code = """
import os, pickle
class Source: draw = pickle.loads(pickle.dumps(os.urandom))
print(len(Source().draw(3)))"""

    assert python(code)[1:] == ["3"]


def test_seeded_and_pickled_generators_behave_as_without_the_agent(python):
    copied = "pickle.loads(pickle.dumps(random.Random('x')))"
    code = f"import pickle, random; random.seed(1); print(random.random(), {copied}.random())"
    plain = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout

    assert python(code)[1:] == plain.splitlines()


def test_agent_notes_each_name_that_was_missed_and_then_puts_the_functions_back(tmp_path):
    program = """
import sys; sys.path.insert(0, sys.argv[1])
import builtins, contextlib, os, warmpod_misses
real, misses = (os.stat, open), warmpod_misses.Misses()
misses.watch()
import pathlib, pickle, shutil
os.path.exists("a/b"), pathlib.Path("c").is_file(), os.access(b"d", 0), os.path.isdir("/usr")
for look in (lambda: open("e"), pathlib.Path("f").read_text, lambda: os.listdir("g")):
    with contextlib.suppress(FileNotFoundError):
        look()
assert os.stat in os.supports_dir_fd and pickle.loads(pickle.dumps(open)) is open
print(*sorted(misses.finish().split("/")))
assert real == (os.stat, builtins.open)
"""
    guest = Path(__file__).parents[1] / "warmpod/guest"

    said = subprocess.check_output([sys.executable, "-ISBc", program, guest], cwd=tmp_path)

    assert said.split() == b"a b c d e f g".split()
