"""The script that containerd runs, with programs that only record their calls."""

import os
import subprocess
from pathlib import Path

import pytest

from warmpod.lifecycle.state_dir import StateDir
from warmpod.shim.restoring.wrapper_link import WrapperLink
from warmpod.shim.starting import wrapper

ID = "a" * 64
OPTIONS = ["--root", "/run/runc", "--log", "create", "--log-format", "json"]


@pytest.fixture(params=["dash", "bash"])
def shell(request):
    """Each is /bin/sh on some nodes."""
    return request.param


@pytest.fixture
def run(tmp_path, node, shell):
    def program(name, body):
        path = tmp_path / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o700)
        return str(path)

    def run(*arguments, python="exit 0"):
        runtime = program("it's runc", 'printf "runc"; printf " [%s]" "$@"; echo; exit 7')
        interpreter = program("python", f'echo "python $4" >> {tmp_path}/calls; {python}')
        (tmp_path / "calls").write_text("")
        script = wrapper.script(node, runtime, interpreter)
        command = [shell, "-c", script, "runc", *OPTIONS, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return done.returncode, (tmp_path / "calls").read_text().splitlines(), done.stdout

    return run


@pytest.fixture
def folder(node):
    planned = StateDir.of(node, ID)
    os.makedirs(planned.path)
    Path(planned.plan).touch()
    return planned


@pytest.mark.parametrize(
    "arguments",
    [
        ["start", ID],
        ["exec", "--process", "$(a b)", ID],
        ["delete", ID],
        ["create", "other"],
        ["features"],
    ],
)
def test_calls_that_need_no_work_reach_the_runtime_unchanged_without_python(run, folder, arguments):
    shown = "".join(f" [{word}]" for word in (*OPTIONS, *arguments))

    assert run(*arguments) == (7, [], f"runc{shown}\n")


def test_create_with_a_plan_is_the_workers(run, folder):
    assert run("create", ID) == (0, ["python create"], "")


def test_start_of_a_restored_container_does_nothing(run, folder):
    Path(folder.restored).touch()

    assert run("start", ID) == (0, [], "")


@pytest.mark.parametrize("failure", ["exit 1", "kill -9 $$"])
def test_broken_worker_still_gives_a_cold_start(run, folder, failure):
    status, calls, output = run("create", ID, python=failure)

    assert (status, calls) == (7, ["python create", "python rollback"])
    assert output.startswith("runc ")


def test_restore_that_was_committed_stands_although_its_worker_died(run, folder):
    Path(folder.restored).touch()

    assert run("create", ID, python="kill -9 $$") == (0, ["python create", "python rollback"], "")


def test_steps_are_logged(run, folder):
    run("create", ID, python="exit 3")

    assert Path(folder.log).read_text().splitlines() == [
        "step wrapper: create, by the plan",
        "step wrapper: create ended with status 3",
        "step wrapper: create, by the runtime alone",
    ]


def test_container_never_starts_on_files_that_could_not_be_put_back(run, folder):
    Path(folder.journal).touch()

    assert run("create", ID, python="exit 1") == (1, ["python create", "python rollback"], "")


@pytest.fixture
def worker(folder):
    """Starts a restore worker that runs these lines with the pipes as descriptors 3, 4 and 5."""
    started = []

    def start(lines):
        for path in (folder.replies, folder.hold, folder.orders):
            os.mkfifo(path)
        pipes = f"3<>{folder.orders} 4<>{folder.replies} 5<>{folder.hold}"
        script = f"exec {pipes}; echo; read -r wrapper <&4; {lines}"
        started.append(subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE))
        started[0].stdout.readline()
        return started[0]

    yield start
    started[0].kill()
    started[0].communicate()


def test_worker_gets_the_containers_streams_and_the_runtime_gets_no_others(
    node, folder, tmp_path, shell
):
    link, paths = WrapperLink(folder), [tmp_path / name for name in ("in", "out", "err")]
    given = [os.open(path, os.O_RDWR | os.O_CREAT) for path in paths]
    command = [shell, "-c", wrapper.script(node, "runc", "false"), "runc", "create", ID]
    with subprocess.Popen(command, stdin=given[0], stdout=given[1], stderr=given[2]) as process:
        try:
            _, taken = link.accept(lambda: process.poll() is None)
            Path(folder.call).write_text("exec ls /proc/self/fd")
            Path(folder.orders).write_text("run\n")
            with open(folder.replies) as replies:
                assert replies.readline() == "0\n"
        finally:
            # The wrapper waits for this, and the end of the block waits for the wrapper.
            link.succeed()

    assert [os.readlink(f"/proc/self/fd/{fd}") for fd in taken] == list(map(str, paths))
    # The last is the folder that ls reads.
    assert paths[1].read_text().split() == ["0", "1", "2", "3"]


def test_wrapper_runs_the_runtime_for_a_waiting_worker_and_starts_no_python(run, folder, worker):
    order = f"echo 'echo restored; exit 5' >{folder.call}; echo run >&3"
    process = worker(f'{order}; read -r status <&4; echo "$status"; echo done >&3')

    assert run("create", ID) == (0, [], "restored\n")
    assert process.stdout.readline() == b"5\n"


@pytest.mark.parametrize(
    ("lines", "status", "calls"),
    [("exit", 0, ["python create"]), ("echo begun >&3", 7, ["python rollback"])],
)
def test_worker_that_dies_is_replaced_or_rolled_back(run, worker, lines, status, calls):
    worker(lines)

    assert run("create", ID)[:2] == (status, calls)


@pytest.mark.parametrize(("ending", "status"), [("echo go >&5; exec sleep 9", 0), ("exit", 1)])
def test_start_of_a_detached_restore_has_its_outcome(run, folder, worker, ending, status):
    has_started = f"until grep -q 'start, which waits' {folder.log}; do sleep 0.01; done"
    worker(f"echo detached >&3; {has_started}; {ending}")

    assert run("create", ID)[0] == 0
    assert run("start", ID)[0] == status
