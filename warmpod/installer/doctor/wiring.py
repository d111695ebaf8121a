"""Checks of an install: the proxy, containerd's handlers, and the kubelet's endpoint."""

import os

from warmpod.api.errors import SnapshotError, WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.cri_proxy import handlers, kube
from warmpod.installer import containerd_config, cri, health
from warmpod.installer.doctor.findings import Concern

_INSTALL = "Run `warmpod install`."


def proxy(settings: Settings) -> str:
    try:
        about = cri.about(settings.listen)
    except WarmpodError as error:
        fix = "Run `warmpod install`. If you have, see `journalctl -u warmpod`."
        raise WarmpodError(error.detail, fix) from None
    if about.config_problem:
        raise Concern(about.config_problem, "Correct the config, and run `warmpod install`.")
    return f"answers on {settings.listen}"


def kubelet(settings: Settings) -> str:
    try:
        health.require_called(settings.listen)
    except WarmpodError as error:
        raise WarmpodError(error.detail, f"Check that the kubelet runs. {_INSTALL}") from None
    return "calls warmpod"


def runtime_handlers(settings: Settings) -> str:
    try:
        status = cri.status(settings.containerd)
    except WarmpodError as error:
        raise WarmpodError(error.detail, "Start containerd.") from None
    found, wrapped = handlers.configured(status), []
    for name, handler in found.items():
        runtime = (handler.get("options") or {}).get("BinaryName") or "runc"
        is_default = bool(name) and handler == found[""]
        if handlers.is_ours(name) or not containerd_config.can_wrap(
            handler.get("runtimeType", ""), runtime
        ):
            continue
        try:
            wrapped.append(handlers.routed(name, status, settings))
        except SnapshotError as failure:
            # Few pods ask for the default handler by its name.
            if not is_default:
                raise WarmpodError(failure.detail, _INSTALL) from None
    return printable(", ".join(wrapped))


def kubeconfig(settings: Settings) -> str:
    given = settings.kubernetes.kubeconfig
    if path := next(filter(os.path.exists, kube.KUBECONFIGS if given is None else [given]), None):
        return printable(path)
    raise Concern(
        "there is none, so pods get no events, and need warmpod.io/ready",
        "Set kubernetes.kubeconfig to the kubelet's.",
    )
