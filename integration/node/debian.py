"""Debian root filesystems, and Python packages to put in them."""

import os
import shutil
import subprocess
import sys

from integration.node.cache import cached, say

HOST_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# Java's package needs the folders under man.
SLIM = [
    f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ("doc", "man/*", "locale", "info")
]


def bootstrap(folder, suite, variant, packages, keyring=HOST_KEYRING, extra=()):
    command = ["mmdebstrap", "--mode=root", f"--variant={variant}", f"--keyring={keyring}"]
    command += [f"--include={','.join(packages)}", *SLIM, *extra, suite, str(folder)]
    if mirror := os.environ.get("WARMPOD_DEBIAN_MIRROR"):
        command.append(mirror)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode and "is expired" in done.stdout + done.stderr:
        say(f"the {suite} index has expired: ignoring its date; signatures are still checked")
        shutil.rmtree(folder, ignore_errors=True)
        command.insert(1, '--aptopt=Acquire::Check-Valid-Until "false"')
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"mmdebstrap could not build {suite}:\n{done.stderr[-3000:]}")


def bookworm():
    """The base of every workload image."""
    packages = ["python3", "libstdc++6", "debian-archive-keyring"]

    def build(folder):
        bootstrap(folder, "bookworm", "essential", packages)
        # Debian compiles the standard library on install, but not all of it on every path.
        chroot(folder, "python3", "-m", "compileall", "-q", "/usr/lib/python3.11")

    return cached("bookworm", packages, build)


def current_keyring():
    """An old host lacks the keys of new suites. Bookworm has them, and the host can verify it."""
    return bookworm() / HOST_KEYRING.lstrip("/")


def chroot(folder, *command):
    environment = {"PATH": "/usr/sbin:/usr/bin", "LANG": "C.UTF-8"}
    done = subprocess.run(
        [shutil.which("chroot") or "/usr/sbin/chroot", folder, *command],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return done.stdout.strip()


def compile_for_bookworm(folder, place):
    """A cold start that compiles its imports would flatter every ratio.

    The status is ignored, because some packages ship files in a newer syntax.
    """
    root = bookworm()
    (loader,) = root.glob("usr/lib/*-linux-gnu/ld-linux-*.so.*")
    python = [loader, "--library-path", loader.parent, root / "usr/bin/python3.11"]
    command = [*python, "-m", "compileall", "-qq", "-j2", "-d", place, folder]
    subprocess.run(command, env={"PYTHONHOME": root / "usr"}, check=False)


def pip(action, python_version, *arguments):
    """Run the host's pip, with the host's index settings, for another Python."""
    command = [sys.executable, "-m", "pip", action, "--quiet", "--only-binary=:all:"]
    done = subprocess.run(
        [*command, "--python-version", python_version, *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"pip {action} failed:\n{done.stderr[-3000:]}")
