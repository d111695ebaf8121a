"""The CUDA helper's life and protocol. No test here loads a driver."""

import json
import os
import signal
import socket
import subprocess
from contextlib import closing

import pytest

from tests.test_gpu_libraries import put
from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.gpu import helper
from warmpod.gpu.client import Driver, resident_command
from warmpod.gpu.messages import DriverCall, DriverReply, DriverRequest, DriverResult
from warmpod.lifecycle.channel import Channel
from warmpod.linux.parallel import Background


@pytest.fixture
def settings(tmp_path):
    put(tmp_path / "driver")
    return Settings().changed(run_dir=str(tmp_path), gpu_driver_root=f"{tmp_path}/driver")


def test_helper_whose_proxy_died_while_it_started_exits(settings):
    # The shell stands between, so the helper's parent is not the process that the command names.
    command = ["sh", "-c", '"$@"; exit', "sh", *resident_command(settings)]

    subprocess.run(command, timeout=60, check=True)

    assert not os.path.exists(settings.gpu_socket)


def test_library_that_cannot_be_loaded_is_named(settings):
    with Driver(settings) as driver, pytest.raises(SnapshotError, match=r"libnvidia-ml\.so\.580"):
        driver.inventory()


@pytest.fixture
def resident(settings):
    """Runs a function on the first connection to the resident helper's socket."""
    with socket.create_server(settings.gpu_socket, family=socket.AF_UNIX) as listener:

        def serve_one(serve):
            with listener.accept()[0] as connection:
                return serve(connection)

        yield lambda serve: Background(lambda: serve_one(serve))


def test_request_and_reply_arrive_whole(settings, resident, monkeypatch):
    requests, reply = [], DriverReply({7: DriverResult(0, 2)})
    monkeypatch.setattr(helper.signal, "alarm", lambda _: None)
    monkeypatch.setattr(helper.Session, "answer", lambda _, sent: requests.append(sent) or reply)
    serving = resident(helper.serve)
    request = DriverRequest(DriverCall.RESTORE, (7,), pairs=(("a", "b"),), timeout=300)

    with Driver(settings) as driver:
        assert [driver.ask(request), driver.ask(request)] == [reply, reply]

    serving.result()
    assert requests == [request, request]


def test_helper_of_the_last_release_is_understood(settings, resident):
    def serve(connection):
        with connection.makefile("rb") as lines:
            connection.sendall(b"0\n")
            received = [json.loads(lines.readline()) for _ in range(2)]
            connection.sendall(b'{"inventory":{"driver":"580.1"}}\n')
        return received

    serving = resident(serve)

    with Driver(settings) as driver:
        assert driver.inventory().driver == "580.1"
    setup, request = serving.result()
    assert setup == {"driver_root": settings.gpu.driver_root, "job": ""}
    assert request["call"] == "inventory"


def test_helper_that_dies_in_a_call_is_reported(settings, resident):
    def die(connection):
        with closing(Channel(connection, object)) as channel:
            channel.send(0)
            return channel.receive(), channel.receive()

    resident(die)

    with Driver(settings) as driver, pytest.raises(SnapshotError, match="died during inventory"):
        driver.inventory()


def test_helper_that_hangs_in_a_call_is_killed(settings, resident):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stuck:

        def hang(connection):
            connection.sendall(b"%d\n" % stuck.pid)
            while connection.recv(1000):
                pass

        resident(hang)

        with pytest.raises(SnapshotError, match="did not return"):
            Driver(settings.changed(gpu_timeout=0.05)).inventory()
        assert stuck.wait(60) == -signal.SIGKILL


def test_resident_helper_that_does_not_greet_is_replaced_by_a_child(settings, resident):
    with Driver(settings) as driver, pytest.raises(SnapshotError, match="libnvidia-ml"):
        driver.inventory()
