"""The chart's image. No registry is in reach, so the recipe's scripts run on the cached roots."""

import shutil
import subprocess

from integration.node import debian, images, paths, software

TAG = "warmpod.test/warmpod:0.1.0"
RECIPE = paths.REPO / "configs/image"
# Its mounts end with its own namespace.
BUILD = """set -e
cd "$1"
mount -t overlay overlay -o "lowerdir=$2,upperdir=upper,workdir=work" root
mount --rbind /dev root/dev
mount -t proc proc root/proc
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
chroot root sh -ec '
    /opt/warmpod/bin/pip install --quiet --no-index --no-deps /wheel/*.whl
    bundle.sh /opt/warmpod'
"""


def build(folder):
    """Returns the archive."""
    for name in ("upper/usr/local/bin", "work", "root", "layer/opt", "layer/usr/local/bin"):
        (folder / name).mkdir(parents=True)
    software.build_package(folder / "upper/wheel")
    shutil.copy(RECIPE / "bundle.sh", folder / "upper/usr/local/bin")
    command = ["unshare", "--mount", "sh", "-c", BUILD, "sh", folder, software.root_filesystem()]
    subprocess.run(command, check=True)
    (folder / "upper/opt/warmpod-image").rename(folder / "layer/opt/warmpod-image")
    shutil.copy(RECIPE / "on-node.sh", folder / "layer/usr/local/bin/on-node")
    images.write(folder / images.ARCHIVE, TAG, [debian.bookworm(), folder / "layer"], ["on-node"])
    return folder / images.ARCHIVE
