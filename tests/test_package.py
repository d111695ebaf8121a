"""What a build holds, and what it needs."""

import ast
import re
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from warmpod.api import toml

TOP = Path(__file__).parents[1]
# pycriu comes with CRIU. The guest's modules import each other by their names in a container.
NOT_FROM_PYPI = {"warmpod", "pycriu", *(file.stem for file in TOP.glob("warmpod/guest/*.py"))}


def build(source, kind, folder):
    command = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        f"--target={kind}",
        "--directory",
        folder,
    ]
    subprocess.run(command, cwd=source, capture_output=True, check=True)
    (built,) = folder.iterdir()
    return built


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "dist-info" not in name}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return contents(build(TOP, "wheel", tmp_path_factory.mktemp("wheel")))


def test_wheel_has_one_package_with_the_linked_folders(files):
    assert {name for name in files if not name.startswith("warmpod/")} == set()
    for file in (
        file for name in ("shim", "gpu", "cri_proxy") for file in (TOP / name).rglob("*.py")
    ):
        assert files[f"warmpod/{file.relative_to(TOP)}"] == file.read_bytes()


def test_wheel_has_the_systemd_units(files):
    for name in ("warmpod.service", "warmpod.socket"):
        assert files[f"warmpod/installer/{name}"] == (TOP / "configs" / name).read_bytes()


def test_sdist_builds_the_same_wheel(files, tmp_path):
    with tarfile.open(build(TOP, "sdist", tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()

    assert contents(build(source, "wheel", tmp_path / "wheel")) == files


def test_every_import_is_declared(files):
    def plain(name):
        return re.sub(r"[-_.]", "-", re.match(r"[\w.-]+", name)[0]).lower()

    imported = set()
    for code in (code for name, code in files.items() if name.endswith(".py")):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    project = toml.loads((TOP / "pyproject.toml").read_text())["project"]
    declared, owners = set(map(plain, project["dependencies"])), metadata.packages_distributions()
    outside = imported - sys.stdlib_module_names - NOT_FROM_PYPI

    assert "grpc" in outside
    assert [name for name in outside if not declared & set(map(plain, owners[name]))] == []


def test_every_module_loads_in_this_python():
    """The test node's Python is newer, and evaluates no annotation."""
    script = """import importlib, pkgutil, sys, unittest.mock, warmpod
sys.modules["pycriu"] = sys.modules["pycriu.images"] = unittest.mock.MagicMock()
for module in pkgutil.walk_packages(warmpod.__path__, "warmpod."):
    if not module.name.endswith("__main__") and ".guest." not in module.name:
        importlib.import_module(module.name)"""

    subprocess.run([sys.executable, "-c", script], check=True)
