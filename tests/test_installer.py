"""What `install` and `uninstall` would write, for the layouts that nodes have."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tomlkit
import yaml

from warmpod.api import config, toml
from warmpod.api.errors import WarmpodError
from warmpod.api.settings import Settings
from warmpod.installer import (
    edits,
    kubelet_config,
    layout,
    proposal,
    record,
    release,
    rollout,
    systemd,
)
from warmpod.installer import units as unit_files
from warmpod.installer.doctor import storage
from warmpod.installer.edits import Edit, Role
from warmpod.linux.command_line import CommandLine

OLD, NEW = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
DIRECT, PROXY = "unix:///run/containerd/containerd.sock", "unix:///run/warmpod/cri.sock"
OWN = "containerd/conf.d/zz-warmpod.toml"
KUBELET = "# Ours.\nkind: KubeletConfiguration\nmaxPods: 50  # Fifty.\n"


def handler(plugin, name, binary="", kind="io.containerd.runc.v2"):
    table = f'plugins."{plugin}".containerd.runtimes.{name}'
    options = (
        f'[{table}.options]\nBinaryName = "{binary}"\nSystemdCgroup = true  # As the kubelet.\n'
    )
    return f'[{table}]\nruntime_type = "{kind}"\n{options}'


def runtimes(text, plugin=OLD):
    return toml.loads(text)["plugins"][plugin]["containerd"]["runtimes"]


class Node:
    """Files under a folder of the test's, and the edits made to them."""

    def __init__(self, top):
        self.top, self.flags, self.record, self.layout = top, [], None, None
        self.write("containerd/config.toml", f"# Ours.\nversion = 2\n{handler(OLD, 'runc')}")
        self.write("kubelet/config.yaml", KUBELET)

    def write(self, name, text):
        (self.top / name).parent.mkdir(parents=True, exist_ok=True)
        (self.top / name).write_bytes(text.encode())

    def read(self, name):
        return (self.top / name).read_bytes().decode()

    def files(self):
        return {file: file.read_bytes() for file in self.top.rglob("*") if file.is_file()}

    def install(self, is_modern=True, key=None):
        command = CommandLine(("--config", "kubelet/config.yaml", *self.flags), str(self.top))
        found = self.layout or layout.NodeLayout(
            "kubeadm",
            "kubelet.service",
            "containerd.service",
            kubelet_config.socket_of(command),
            f"{self.top}/containerd/config.toml",
            "/usr/bin",
            command,
            (f"{self.top}/kubelet/flags.env",),
        )
        own = edits.read(path := f"{self.top}/warmpod.toml")
        request = proposal.InstallOptions(path, own, config.parse(own or b"", path), key)
        wanted = proposal.to_install(request, found, is_modern, self.record)
        for edit in wanted.edits:
            edit.make()
        record.save(wanted.record)
        self.record = record.load()
        return wanted

    def uninstall(self):
        for edit in proposal.to_uninstall(self.record):
            edit.make()
        record.save(None)

    def round_trip(self, **options):
        """Returns the files as they were while installed."""
        before = self.files()
        self.install(**options)
        installed = {str(f.relative_to(self.top)): d.decode() for f, d in self.files().items()}
        assert self.install(**options).edits == []
        self.uninstall()
        assert self.files() == before
        return installed


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(unit_files, "FOLDER", f"{tmp_path}/units")
    monkeypatch.setattr(record, "PATH", f"{tmp_path}/installed.json")
    monkeypatch.setattr(proposal, "LAST_GOOD", f"{tmp_path}/last-good.toml")
    monkeypatch.setattr(proposal, "LAUNCHER", f"{tmp_path}/serve.sh")
    monkeypatch.setattr(proposal, "RECONCILER", f"{tmp_path}/reconcile.sh")
    monkeypatch.setattr(layout, "_RANCHER_CONFIG", f"{tmp_path}/{{}}/config.yaml")
    return Node(tmp_path)


@pytest.mark.parametrize("ending", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize(("version", "plugin"), [(2, OLD), (3, NEW)])
def test_each_handler_gets_a_twin_and_every_line_stays(host, version, plugin, ending):
    default = f'[plugins."{plugin}".containerd]\ndefault_runtime_name = "nvidia"\n'
    text = f"# Ours.\nversion = {version}\n{default}{handler(plugin, 'runc')}"
    text += handler(plugin, "nvidia", "/usr/bin/nvidia-container-runtime")
    text += handler(plugin, "gvisor", kind="io.containerd.runsc.v1")
    host.write("containerd/config.toml", text := text.strip().replace("\n", ending))

    installed = host.round_trip()

    assert installed["containerd/config.toml"].partition(ending)[2] == text
    found = runtimes(installed[OWN], plugin)
    assert {name: table["options"] for name, table in found.items() if "warmpod" in name} == {
        name: {"BinaryName": f"/var/lib/warmpod/bin/{binary}", "SystemdCgroup": True}
        for name, binary in [
            ("warmpod", "nvidia-container-runtime"),
            ("warmpod-nvidia", "nvidia-container-runtime"),
            ("warmpod-runc", "runc"),
        ]
    }
    own = config.parse(installed["warmpod.toml"].encode(), "")
    assert set(own.runtimes) == {"runc", "/usr/bin/nvidia-container-runtime"}


@pytest.mark.parametrize("is_modern", [False, True])
def test_handlers_are_those_that_that_containerd_sees(host, is_modern):
    host.write("containerd/config.toml", 'version = 2\nimports = ["d/*.toml", "config.toml"]\n')
    host.write("containerd/d/a.toml", f"version = 2\n{handler(OLD, 'crun', 'crun')}")
    host.write("containerd/d/b.toml", f"version = 2\n{handler(OLD, 'runc')}")
    host.write("containerd/d/c.toml", "version = 2\n")

    found = runtimes(host.round_trip(is_modern=is_modern)[OWN])

    assert found["warmpod"]["options"]["SystemdCgroup"]
    assert ("warmpod-crun" in found) == is_modern


@pytest.mark.parametrize(("is_modern", "plugin"), [(False, OLD), (True, NEW)])
def test_containerd_without_a_config_gets_one(host, is_modern, plugin):
    (host.top / "containerd/config.toml").unlink()

    found = runtimes(host.round_trip(is_modern=is_modern)[OWN], plugin)

    assert set(found) == {"warmpod", "warmpod-runc"} | (set() if is_modern else {"runc"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[plugins.cri]\nsandbox_image = 'x'", "containerd config migrate"),
        ("version = ", "containerd would not start"),
        (f"version = 2\n{handler(OLD, 'runc', 'runsc')}", "no handler that runs runc or crun"),
    ],
)
def test_config_that_cannot_take_handlers_is_refused_with_the_fix(host, text, words):
    host.write("containerd/config.toml", text)

    with pytest.raises(WarmpodError, match=words):
        host.install()


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: f"{text}[debug]\nlevel = 'info'\n",
        lambda text: tomlkit.dumps(toml.loads(text) | {"debug": {"level": "info"}}),
    ],
    ids=["after", "rewritten-by-a-tool"],
)
@pytest.mark.parametrize("again", [False, True])
def test_uninstall_keeps_what_the_operator_changed_since(host, edit, again):
    original = toml.loads(host.read("containerd/config.toml"))
    host.install()
    host.write("containerd/config.toml", edit(host.read("containerd/config.toml")))
    host.write("kubelet/config.yaml", host.read("kubelet/config.yaml").replace("50", "60"))
    host.write("warmpod.toml", 'log_level = "debug"\n')
    if again:
        host.install()

    host.uninstall()

    usual = {"imports": [f"{host.top}/containerd/conf.d/*.toml"], "debug": {"level": "info"}}
    assert toml.loads(host.read("containerd/config.toml")) == original | usual
    assert not (host.top / OWN).exists()
    endpoint = f"containerRuntimeEndpoint: {DIRECT}\n"
    assert host.read("kubelet/config.yaml") == KUBELET.replace("50", "60") + endpoint
    assert host.read("warmpod.toml") == 'log_level = "debug"\n'


@pytest.mark.parametrize(
    "text",
    [
        KUBELET,
        KUBELET.strip(),
        f"\ufeff#containerRuntimeEndpoint: old\r\ncontainerRuntimeEndpoint: '{DIRECT}' # Ours.\r\n",
        'containerRuntimeEndpoint: ""\n',
        json.dumps({"maxPods": 50}, indent="\t"),
        json.dumps({"maxPods": 50, "containerRuntimeEndpoint": DIRECT}),
    ],
)
def test_only_the_kubelets_endpoint_changes(host, text):
    def parsed(text):
        return json.loads(text) if text.startswith("{") else yaml.safe_load(text)

    host.write("kubelet/config.yaml", text)

    after = host.round_trip()["kubelet/config.yaml"]

    assert parsed(after) == parsed(text) | {"containerRuntimeEndpoint": PROXY}
    assert [
        word for word in ("# Ours.", "Endpoint: old") if (word in text) != (word in after)
    ] == []


def test_endpoint_is_changed_in_drop_ins_and_in_kubeadms_own_copy(host):
    host.flags = ["--config-dir=kubelet/d"]
    for name in ("d/10.conf", "instance-config.yaml"):
        host.write(f"kubelet/{name}", "containerRuntimeEndpoint: unix:///run/other.sock\n")

    installed = host.round_trip()

    assert installed["kubelet/config.yaml"] == KUBELET
    assert PROXY in installed["kubelet/d/10.conf"]
    assert PROXY in installed["kubelet/instance-config.yaml"]
    assert 'containerd = "/run/other.sock"' in installed["warmpod.toml"]


def test_flag_is_changed_where_the_unit_gets_it(host):
    host.flags = ["--container-runtime-endpoint", DIRECT]
    with pytest.raises(WarmpodError, match="from none of its unit's files"):
        host.install()
    text = (
        f'# --container-runtime-endpoint=old\nARGS="--container-runtime-endpoint {DIRECT} -v=2"\n'
    )
    host.write("kubelet/flags.env", text)

    assert host.round_trip()["kubelet/flags.env"] == text.replace(DIRECT, PROXY)


def test_uninstall_follows_an_endpoint_that_an_upgrade_has_moved(host):
    host.flags = [f"--container-runtime-endpoint={DIRECT}"]
    host.write("kubelet/flags.env", f"ARGS={host.flags[0]}\n")
    host.install()
    host.write("kubelet/flags.env", "ARGS=\n")
    host.write("kubelet/config.yaml", f"containerRuntimeEndpoint: {PROXY}\n")

    host.uninstall()

    assert host.read("kubelet/config.yaml") == f"containerRuntimeEndpoint: {DIRECT}\n"


def test_node_that_was_set_up_by_hand_is_taken_over(host):
    original = host.read("containerd/config.toml")
    host.write("containerd/config.toml", original + handler(OLD, "warmpod", "/var/lib/w/runc"))
    host.write("kubelet/config.yaml", f"containerRuntimeEndpoint: {PROXY}\n")

    assert host.install().settings.containerd == Settings().containerd
    host.uninstall()

    assert host.read("containerd/config.toml") == original
    assert host.read("kubelet/config.yaml") == f"containerRuntimeEndpoint: {DIRECT}\n"


@pytest.mark.parametrize("is_modern", [False, True])
def test_handlers_outlast_a_toolkit_that_comes_and_goes(host, is_modern):
    nvidia = handler(OLD, "nvidia", "/usr/local/nvidia/toolkit/nvidia-container-runtime")
    host.install(is_modern)
    # It copies whatever containerd has, and so our handlers too.
    stale = handler(OLD, "runc") + handler(OLD, "warmpod", "/stale")
    host.write("containerd/conf.d/99-nvidia.toml", f"version = 2\n{stale}{nvidia}")

    host.install(is_modern)
    while_there = runtimes(host.read(OWN))
    (host.top / "containerd/conf.d/99-nvidia.toml").unlink()
    host.install(is_modern)

    assert while_there["warmpod"]["options"]["BinaryName"] == "/var/lib/warmpod/bin/runc"
    assert ("nvidia" in while_there) != is_modern
    afterwards = runtimes(host.read(OWN))
    assert ("warmpod-nvidia" in afterwards, "nvidia" in afterwards) == (True, False)


def test_own_file_comes_last_and_brings_in_no_file_that_was_not_read(host):
    host.write("containerd/config.toml", 'version = 2\nimports = ["d/*.toml"]\n')
    host.write("containerd/d/a.toml", 'version = 2\nimports = ["../later.toml"]\n')
    host.write("containerd/later.toml", "version = 2\n")
    host.write("containerd/conf.d/unused.toml", "not TOML")

    installed = host.round_trip()

    assert "conf.d/*.toml" not in installed["containerd/config.toml"]


def test_handlers_of_an_earlier_release_move_into_the_own_file(host):
    original = host.read("containerd/config.toml")
    block = f"\n# BEGIN warmpod.\n{handler(OLD, 'warmpod', '/old')}# END warmpod\n"
    host.write("containerd/config.toml", original + block)

    host.install()

    assert host.read("containerd/config.toml").partition("\n")[2] == original


def test_rancher_that_imports_a_folder_gets_a_file_there_and_no_template(host, monkeypatch):
    folder = "data/agent/etc/containerd"
    generated = f'version = 3\nimports = ["{host.top}/{folder}/config-v3.toml.d/*.toml"]\n'
    host.write("k3s/config.yaml", f"data-dir: {host.top}/data\n")
    host.write(f"{folder}/config.toml", generated)
    systemd_with(monkeypatch, "k3s.service")
    host.layout = layout.find()

    installed = host.round_trip()

    assert installed[f"{folder}/config.toml"] == generated
    assert "warmpod" in runtimes(installed[f"{folder}/config-v3.toml.d/zz-warmpod.toml"], NEW)
    assert not any(name.endswith(".tmpl") for name in installed)


def systemd_with(monkeypatch, name, kill_mode="process", files=()):
    monkeypatch.setattr(systemd, "is_init", lambda: True)
    monkeypatch.setattr(systemd, "unit", lambda n: systemd.Unit(n, n == name, 1, kill_mode, files))


@pytest.mark.parametrize(
    ("unit", "version", "plugin", "template", "own"),
    [
        ("k3s.service", 3, NEW, "config-v3.toml.tmpl", ""),
        ("rke2-agent.service", 2, OLD, "config.toml.tmpl", '{{ template "base" . }}\n# Ours.\n'),
    ],
)
def test_rancher_gets_a_template_and_a_kubelet_flag(
    host, monkeypatch, unit, version, plugin, template, own
):
    product, folder = unit.split(".")[0].split("-")[0], "data/agent/etc/containerd"
    generated = f"version = {version}\n{handler(plugin, 'runc')}"
    host.write(f"{product}/config.yaml", f"data-dir: {host.top}/data\n")
    host.write(f"{folder}/config.toml", generated)
    if own:
        host.write(f"{folder}/{template}", own)
    systemd_with(monkeypatch, unit)
    host.layout = layout.find()

    installed = host.round_trip(is_modern=version > 2)

    assert installed[f"{folder}/config.toml"] == generated
    rendered = installed[f"{folder}/{template}"].replace('{{ template "base" . }}', generated)
    assert set(runtimes(rendered, plugin)) == {"runc", "warmpod", "warmpod-runc"}
    assert yaml.safe_load(installed[f"{product}/config.yaml.d/zz-warmpod.yaml"]) == {
        "kubelet-arg+": [f"container-runtime-endpoint={PROXY}"]
    }
    assert "/run/k3s/containerd/containerd.sock" in installed["warmpod.toml"]
    assert f"PATH={host.top}/data/" in installed["serve.sh"]


def test_service_whose_restart_would_kill_pods_is_not_touched(host, monkeypatch):
    systemd_with(monkeypatch, "k3s.service", "control-group")

    with pytest.raises(WarmpodError, match="KillMode=process"):
        layout.find()


def test_key_is_private_is_never_shown_and_outlasts_an_install_without_it(host):
    host.write("warmpod.toml", f'security.key_file = "{host.top}/key"')
    (edit,) = (edit for edit in host.install(key=b"hunter2").edits if edit.role is Role.KEY)

    assert "hunter2" not in edit.diff()
    assert host.install().edits == []
    assert os.stat(host.top / "key").st_mode & 0o777 == 0o600


def test_edit_keeps_a_files_mode_and_follows_its_link(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)

    Edit(str(link), Role.KUBELET, b"old", b"new").make()

    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o640,
    )


@pytest.mark.parametrize(("text", "words"), [('{"format": 2}', "newer release"), ("{", "damaged")])
def test_record_that_cannot_be_trusted_is_refused(host, text, words):
    host.write("installed.json", text)

    with pytest.raises(WarmpodError, match=words):
        record.load()


def test_odd_paths_stay_text_in_the_launcher():
    odd = "/a b/$(id)/'\n"
    script = unit_files.launcher(["/bin/sh", "-c", 'printf %s "$PATH$0"', odd], odd, "0")

    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout == odd * 2


def test_neither_an_install_nor_an_upgrade_reloads_systemd(host, monkeypatch):
    monkeypatch.setattr(unit_files, "FOLDER", f"{host.top}/systemd/system")
    first = host.install().edits
    monkeypatch.setattr(release, "digest", lambda: "newer")
    upgrade = host.install().edits
    host.write("warmpod.toml", 'listen = "/run/moved.sock"')

    assert [edit.path for edit in upgrade] == [proposal.LAUNCHER]
    assert not any(map(rollout.needs_reload, first + upgrade))
    assert any(map(rollout.needs_reload, host.install().edits))


def test_units_are_the_samples_with_this_nodes_values():
    samples = Path(__file__).parents[1] / "configs"

    def changed(name, written):
        sample = (samples / name).read_text().splitlines()
        return [new for old, new in zip(sample, written.splitlines(), strict=True) if old != new]

    service = unit_files.service("/bin/sh serve.sh", "k3s.service")
    assert changed("warmpod.service", service) == [
        "Before=k3s.service",
        "ExecStart=/bin/sh serve.sh",
    ]
    assert changed("warmpod.socket", unit_files.socket("/run/5%")) == ["ListenStream=/run/5%%"]
    assert changed("warmpod.socket", unit_files.socket(Settings().listen)) == []


@pytest.mark.parametrize(
    ("text", "flags", "threshold"),
    [
        ("", [], 150),
        ("evictionHard: {memory.available: 1Gi}", [], 0),
        ("evictionHard: {nodefs.available: 5%}\nevictionSoft: {imagefs.available: 300}", [], 300),
        ("evictionHard: {nodefs.available: 5%}", ["--eviction-hard=nodefs.available<25%"], 250),
    ],
)
def test_eviction_threshold_is_the_highest_that_applies(host, text, flags, threshold):
    host.write("kubelet/config.yaml", text)
    command = CommandLine(("--config=kubelet/config.yaml", *flags), str(host.top))

    assert storage.eviction_threshold(command, 1000) == threshold
