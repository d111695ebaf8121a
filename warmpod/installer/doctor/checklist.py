"""Which checks run, and in what order."""

import os
from contextlib import suppress
from functools import partial

import msgspec

from warmpod.api.errors import WarmpodError
from warmpod.api.settings import Settings
from warmpod.cri_proxy.serving import handlers
from warmpod.installer import cri, layout, proposal, record, release
from warmpod.installer.doctor import machine, storage, wiring
from warmpod.installer.doctor.findings import Check
from warmpod.linux import command_line
from warmpod.linux.command_line import CommandLine


def prerequisites(settings: Settings, search_path: str) -> list[Check]:
    """What must hold before an install. From here on, programs are found as containerd would."""
    os.environ["PATH"] = release.search_path(search_path)
    switches: tuple[str, ...] = ()
    with suppress(WarmpodError):
        default = handlers.configured(cri.status(settings.containerd))[""]
        if (default.get("options") or {}).get("SystemdCgroup"):
            switches = ("--systemd-cgroup",)
    return [
        Check("kernel", machine.kernel),
        Check("cgroups", machine.cgroups),
        Check("nftables", machine.nftables),
        Check("CRIU", machine.criu),
        Check("Python", machine.python),
        Check("pycriu", machine.pycriu),
        Check("code", machine.code),
        Check("containerd", partial(machine.containerd, settings)),
        *(Check("runtime", partial(machine.runtime, name, switches)) for name in settings.runtimes),
        Check("disk", partial(storage.disk, settings)),
        Check("kubeconfig", partial(wiring.kubeconfig, settings)),
    ]


def everything(settings: Settings, config_path: str | None) -> list[Check]:
    search_path, kubelet = os.environ.get("PATH", ""), command_line.find("kubelet") or CommandLine()
    # Before an install, the config does not yet know this node.
    with suppress(WarmpodError):
        found = layout.find()
        search_path = found.search_path
        socket = proposal.containerd_socket(found, settings, record.load())
        if not os.path.exists(settings.containerd) and cri.version(socket):
            settings = msgspec.structs.replace(settings, containerd=socket)
    return [
        *prerequisites(settings, search_path),
        Check("disk floor", partial(storage.floor, settings, kubelet)),
        *([Check("shared store", partial(storage.shared, settings))] * bool(settings.store.shared)),
        Check("GPUs", partial(machine.gpus, settings)),
        Check("config", partial(wiring.config_file, config_path)),
        Check("node's files", wiring.files),
        *of_install(settings),
    ]


def of_install(settings: Settings) -> list[Check]:
    return [
        Check("proxy", partial(wiring.proxy, settings)),
        Check("handlers", partial(wiring.runtime_handlers, settings)),
        Check("kubelet", partial(wiring.kubelet, settings)),
    ]
