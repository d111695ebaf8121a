"""containerd's mirrors, from its config files as people write them."""

import subprocess

import pytest

from warmpod.transfer.backends import mirrors
from warmpod.transfer.backends.mirrors import Mirror

REGISTRY = "registry.example:5000"


@pytest.fixture
def config(tmp_path):
    (file := tmp_path / "config.toml").write_text('version = 3\nimports = ["conf.d/*.toml"]\n')
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d/hosts.toml").write_text(
        f"[plugins.'io.containerd.cri.v1.images'.registry]\nconfig_path = '/none:{tmp_path}/certs'"
    )
    return file


def found(config, text, name=REGISTRY):
    (folder := config.parent / "certs" / name).mkdir(parents=True, exist_ok=True)
    (folder / "hosts.toml").write_bytes(text.encode())
    return mirrors.of(REGISTRY, str(config))


@pytest.mark.parametrize("name", [REGISTRY, "registry.example_5000_", "_default"])
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_hosts_that_may_pull_come_in_the_files_order(config, name, start, end):
    lines = [
        f'server = "https://{REGISTRY}"',
        '[host."http://127.0.0.1:4001"]',
        'capabilities = ["pull", "resolve"]',
        '[host."http://127.0.0.1:4001".header]',
        f'X-Dragonfly-Registry = ["https://{REGISTRY}"]',
        '[host."https://pushes.example"]',
        'capabilities = ["push"]',
        '[host."cache.example/v2/team"]',
        "override_path = true",
        'ca = "ca.pem"',
    ]

    assert found(config, start + end.join(lines), name) == [
        Mirror(
            "http://127.0.0.1:4001/v2", headers=(("X-Dragonfly-Registry", f"https://{REGISTRY}"),)
        ),
        Mirror("https://cache.example/v2/team", verify=f"{config.parent}/certs/{name}/ca.pem"),
    ]


def test_registrys_own_folder_hides_the_default(config):
    found(config, '[host."http://all.example"]', "_default")

    assert found(config, '[host."http://own.example"]') == [Mirror("http://own.example/v2")]


@pytest.mark.parametrize("text", ['[host."a"', 'host = "a"', '[host."a"]\nskip_verify = "no"'])
def test_broken_file_gives_no_mirror_and_a_warning(config, text, caplog):
    assert found(config, text) == []
    assert "mirrors of registry.example:5000 are not used" in caplog.text


def test_mirrors_in_the_config_itself_are_used(config):
    table = 'plugins."io.containerd.grpc.v1.cri".registry.mirrors'
    config.write_text(f'version = 2\n[{table}."*"]\nendpoint = ["http://cache.example:5000/"]')

    assert mirrors.of(REGISTRY, str(config)) == [Mirror("http://cache.example:5000/v2")]


def test_config_is_the_last_one_named_and_lies_in_containerds_own_folder(tmp_path):
    command = ["sh", "-c", "echo; read line", "--config=first.toml", "-c", "config.toml"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as containerd:
        containerd.stdout.readline()

        assert mirrors.config_of(containerd.pid, "") == str(tmp_path / "config.toml")
    assert mirrors.config_of(0, "") == "/etc/containerd/config.toml"
