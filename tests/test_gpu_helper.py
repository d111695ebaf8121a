"""The resident CUDA helper's life. It needs only to find a driver, and never loads it."""

import os
import subprocess

import pytest

from tests.test_gpu_libraries import put
from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.gpu.client import Driver, resident_command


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
