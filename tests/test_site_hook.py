"""The .pth file that starts the agent, in images laid out as real ones are."""

import subprocess
import sys

from warmpod.shim.fs import site_hook

SITES = [
    "usr/lib/python3/dist-packages",
    "usr/local/lib/python3.12/site-packages",
    "usr/lib64/python3.9/site-packages",
    "app/.venv/lib/python3.13/site-packages",
    "opt/conda/envs/serve/lib/python3.10/site-packages",
    "var/lib/app/venv/lib/python3.11/site-packages",
    "home/u/.local/share/uv/python/cpython/lib/python3.12/site-packages",
    "home/u/.cache/pypoetry/virtualenvs/app-x/lib/python3.11/site-packages",
]


def test_every_site_directory_gets_it_and_no_link_is_followed(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside/lib/python3.12/site-packages"
    for folder in (outside, *(root / site for site in SITES)):
        folder.mkdir(parents=True)
    (root / "srv").symlink_to(tmp_path / "outside")
    (root / SITES[0] / site_hook.NAME).symlink_to(outside / "planted")

    site_hook.install(str(root))

    assert all((root / site / site_hook.NAME).read_bytes() for site in SITES[1:])
    assert not list(outside.iterdir())


def test_it_does_nothing_in_a_container_without_the_agent(tmp_path):
    (tmp_path / site_hook.NAME).write_bytes(site_hook.line())
    code = "import site, sys; p = sys.path[:]; site.addpackage(sys.argv[1], sys.argv[2], set())"

    done = subprocess.run(
        [sys.executable, "-c", f"{code}; assert sys.path == p", tmp_path, site_hook.NAME],
        capture_output=True,
    )

    assert (done.returncode, done.stderr) == (0, b"")
