"""In place of the throwaway node, each file of tests gets a fresh machine that runs systemd."""

import shutil
import tempfile
from pathlib import Path

import pytest

from integration import cluster, host
from integration.machine import image, init, lifecycle, packages
from integration.node import enter, paths


@pytest.fixture(scope="session")
def chart_image():
    paths.CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Beside the cache, because an overlay's upper folder cannot be on every filesystem.
    folder = Path(tempfile.mkdtemp(dir=paths.CACHE))
    try:
        yield image.build(folder)
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="module", autouse=True)
def node(request):
    def state():
        return host.state(), [Path("/proc/sys", name).read_text() for name in init.SYSCTLS]

    lifecycle.down()
    untouched = state()
    lifecycle.up()
    yield
    record = enter.read_record()
    kept = paths.REPO / f"build/machine-logs/{request.path.stem}.log"
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.write_text(cluster.run("journalctl", "--no-pager", check=False).stdout)
    lifecycle.down()
    assert state() == untouched
    assert host.leftovers(record) == []


@pytest.fixture
def same_mounts():
    """systemd mounts and unmounts for each service that these tests start and stop."""


@pytest.fixture
def namespace():
    made = cluster.Namespace()
    yield made
    cluster.kubectl("-n", made.name, "delete", "pods", "--all")


@pytest.fixture(scope="module")
def program(node, chart_image):
    """warmpod from a pipx install of a git URL. The clone is gone afterwards."""
    packages.prepare(chart_image)
    # With its links, as a clone has them.
    ignored = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    shutil.copytree(paths.REPO, cluster.path("/srv/clone"), symlinks=True, ignore=ignored)
    commit = "git -c user.name=test -c user.email=test@node commit -qm all"
    cluster.run("sh", "-ec", f"cd /srv/clone; git init -q; git add .; {commit}")
    packages.pipx_install("git+file://localhost/srv/clone")
    cluster.run("rm", "-r", "/srv/clone")
