"""Install warmpod on the machine as an operator would, with pipx."""

import shutil

from integration import cluster
from integration.machine import software
from integration.node import paths

CRIU = "/usr/sbin/criu"
CONFIG = "/etc/warmpod/config.toml"


def prepare(chart_image):
    """The distribution's CRIU is too old, so the chart's image lends its own."""
    (bundle,) = chart_image.parent.glob("layer/opt/warmpod-image/*")
    inside = f"/opt/warmpod-image/{bundle.name}"
    for part in ("bundled", "libs"):
        shutil.copytree(bundle / part, cluster.path(f"{inside}/{part}"))
    cluster.path(CRIU).symlink_to(f"{inside}/bundled/criu")
    pycriu = "lib/python3/dist-packages/pycriu"
    shutil.copytree(bundle / pycriu, cluster.path(f"/usr/{pycriu}"))
    cluster.path(CONFIG).parent.mkdir()
    cluster.path(CONFIG).write_text('# Mine.\n[store]\nmin_free = "1Gi"\n')


def pipx_install(source, *options, release=None):
    wheels = f"{paths.INSIDE_SOFTWARE}/{software.wheels(release).name}"
    offline = ["PIP_NO_INDEX=1", f"PIP_FIND_LINKS={wheels}"]
    command = ["pipx", "install", "--global", "--system-site-packages", *options, source]
    cluster.run("env", "-C", "/", *offline, *command)
