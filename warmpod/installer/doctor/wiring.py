"""Checks of an install: the proxy, containerd's handlers, and the kubelet's endpoint."""

import time
from urllib.parse import quote

from warmpod.api import config
from warmpod.api.errors import SnapshotError, WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.cri_proxy.clients import kube
from warmpod.cri_proxy.serving import handlers
from warmpod.installer import containerd_config, cri, health, reconcile, record
from warmpod.installer.doctor.findings import Concern
from warmpod.kube.api import Api, ApiError, path_of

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
    if (path := (api := Api(settings)).kubeconfig) is None:
        raise Concern(
            "there is none, so pods get no events, and need warmpod.io/ready",
            "Set kubernetes.kubeconfig to the kubelet's.",
        )
    try:
        name = api.node_name()
        api.call("GET", f"{path_of('pods')}?limit=1&fieldSelector=spec.nodeName={quote(name)}")
        subject, text = {"kind": "Node", "name": name, "uid": name}, "warmpod can post events."
        kube.post_event(api, subject, "NodeChecked", text, False, time.time_ns())
    except ApiError as error:
        raise WarmpodError(
            f"the API server cannot be used, so every pod starts cold: {printable(str(error))}",
            "Set kubernetes.kubeconfig to a file that works for root. If it runs a plugin by its"
            " name alone, that must be on containerd's PATH.",
        ) from None
    return printable(f"{path} has read pods and posted an event, as node {name}")


def config_file(path: str | None) -> str:
    config.load(path)
    return "is valid"


def files() -> str:
    if (earlier := record.load()) is None:
        return "were set up by hand"
    if (found := reconcile.drift(earlier)).wanted.edits:
        raise WarmpodError(f"something has rewritten {found}", "Run `warmpod reconcile`.")
    return "are as warmpod left them"
