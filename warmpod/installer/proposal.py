"""Decide what to write. Nothing here changes the node."""

import os
import shlex
import sys
from typing import NamedTuple

import msgspec
import tomlkit

from warmpod.api import config
from warmpod.api.errors import WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.installer import containerd_config, edits, kubelet_config, release, units
from warmpod.installer.edits import Edit, Role
from warmpod.installer.layout import NodeLayout
from warmpod.installer.record import Changed, Record
from warmpod.snapshot import checksums
from warmpod.transfer.backends import credentials

LAST_GOOD = "/etc/warmpod/last-good.toml"
LAUNCHER = "/etc/warmpod/serve.sh"
RECONCILER = "/etc/warmpod/reconcile.sh"
CRIU = "/usr/local/sbin/criu"
_MODES = {Role.SETTINGS: 0o600, Role.KEY: 0o600}


class InstallOptions(NamedTuple):
    config_path: str
    # The config as the operator wants it, and what it says.
    config: bytes | None
    settings: Settings
    key: bytes | None = None
    # The files of the store's credentials, by name. None leaves the node's as they are.
    credentials: dict[str, bytes] | None = None
    # Whether to leave out a service that has not been given its config yet.
    is_partial: bool = False


class Proposal(NamedTuple):
    settings: Settings
    edits: list[Edit]
    record: Record
    handlers: tuple[str, ...]
    notes: tuple[str, ...]


def containerd_socket(layout: NodeLayout, settings: Settings, earlier: Record | None) -> str:
    if not layout.socket:
        return settings.containerd
    if earlier and layout.socket == earlier.listen:
        return earlier.containerd
    # On a node that was set up by hand, the kubelet is already calling the proxy.
    return settings.containerd if layout.socket == settings.listen else layout.socket


def to_install(
    request: InstallOptions, layout: NodeLayout, is_modern: bool, earlier: Record | None
) -> Proposal:
    """Start from the files as they would be without warmpod, so that install can be repeated."""
    settings = request.settings
    record = Record(
        kubelet_unit=layout.kubelet_unit,
        containerd_unit=layout.containerd_unit,
        kubelet_health=kubelet_config.health_address(layout.kubelet),
        listen=settings.listen,
        containerd=containerd_socket(layout, settings, earlier),
        state_dir=settings.state_dir,
        config_path=request.config_path,
        kubelet_files=tuple(kubelet_config.candidates(layout.kubelet, layout.kubelet_unit_files)),
    )
    past = earlier or record
    wrapping = _containerd(request, layout, is_modern, past)
    own = _own_config(request, record.containerd, wrapping.runtimes)
    settings = config.parse(own, printable(request.config_path))
    wanted = {
        Role.SETTINGS: {request.config_path: own},
        Role.KEY: _secrets(request, settings),
        Role.OURS: {LAST_GOOD: own, **_units(request, layout), **_criu(past)},
        Role.CONTAINERD: wrapping.files,
        Role.KUBELET: _kubelet(request, layout, past),
    }
    replaced = () if request.credentials is None else (f"{credentials.FOLDER}/",)
    kept = (path for path, file in past.files.items() if file.role is Role.KEY)
    files = {path: past.files[path] for path in kept if not path.startswith(replaced)}
    changes = []
    for role, contents in wanted.items():
        for path, content in contents.items():
            # That file is ours alone, though it is for the kubelet.
            original = None if path == layout.drop_in else past.without_warmpod(path, role)
            files[path] = Changed(role, original, checksums.of_bytes(content))
            mode = {CRIU: 0o755, LAST_GOOD: 0o600}.get(path) or _MODES.get(role, 0o644)
            changes.append(Edit(path, role, edits.read(path), content, mode))
    changes += [edit for edit in to_uninstall(past) if edit.path not in files]
    changes = [edit for edit in changes if edit.before != edit.after]
    record = msgspec.structs.replace(record, files=files)
    return Proposal(settings, changes, record, wrapping.handlers, wrapping.notes)


def to_uninstall(record: Record) -> list[Edit]:
    changes = (
        Edit(path, role, edits.read(path), record.without_warmpod(path, role), _mode(path))
        for path, role in record.roles().items()
    )
    return [edit for edit in changes if edit.before != edit.after]


def _secrets(request: InstallOptions, settings: Settings) -> dict[str, bytes]:
    named = (request.credentials or {}).items()
    found = {os.path.join(credentials.FOLDER, name): data for name, data in named}
    return found if request.key is None else found | {settings.security.key_file: request.key}


def _containerd(
    request: InstallOptions, layout: NodeLayout, is_modern: bool, past: Record
) -> containerd_config.Wrapping:
    main, is_generated = layout.containerd_config, bool(layout.drop_in)
    if not main or (request.is_partial and is_generated and not os.path.exists(main)):
        return containerd_config.Wrapping({}, (), request.settings.runtimes, ())
    return containerd_config.wrap(
        main,
        is_modern,
        is_generated,
        request.settings,
        lambda path: past.without_warmpod(path, Role.CONTAINERD),
    )


def _mode(path: str) -> int:
    return os.stat(path).st_mode & 0o777 if os.path.exists(path) else 0o600


def _own_config(request: InstallOptions, containerd: str, runtimes: tuple[str, ...]) -> bytes:
    """The operator's config, with this node's containerd socket and runtimes added."""
    given = request.settings
    chosen = () if given.runtimes == Settings().runtimes else given.runtimes
    by_wrapper = {given.wrapper_for(name): name for name in (*chosen, *runtimes)}
    needed: dict[str, object] = {}
    if given.containerd != containerd:
        needed["containerd"] = containerd
    if set(given.runtimes) != set(by_wrapper.values()):
        needed["runtimes"] = list(by_wrapper.values())
    old = request.config or b"# warmpod's config. After a change, run `warmpod install` again.\n"
    if not needed:
        return old
    document = tomlkit.parse(config.text_of(old))
    document.update(needed)
    return tomlkit.dumps(document).encode()


def _units(request: InstallOptions, layout: NodeLayout) -> dict[str, bytes]:
    command = [sys.executable, "-I", "-m", "warmpod.cli", "serve"]
    command += ["--config", request.config_path, "--fallback-config", LAST_GOOD]
    reconciling = [sys.executable, "-I", "-m", "warmpod.cli", "reconcile"]
    service = units.service(f"/bin/sh {LAUNCHER}", layout.kubelet_unit)
    return {
        # New code changes the digest, and so restarts the service.
        LAUNCHER: os.fsencode(units.launcher(command, layout.search_path, release.digest())),
        f"{units.FOLDER}/{units.SOCKET}": os.fsencode(units.socket(request.settings.listen)),
        f"{units.FOLDER}/{units.SERVICE}": os.fsencode(service),
        RECONCILER: os.fsencode(units.launcher(reconciling, layout.search_path, "")),
        **{
            f"{units.FOLDER}/{name}": os.fsencode(text)
            for name, text in units.reconcilers(f"/bin/sh {RECONCILER}", layout.watched).items()
        },
    }


def _criu(past: Record) -> dict[str, bytes]:
    """runc runs whichever CRIU comes first on containerd's PATH."""
    if (bundled := release.bundled_criu()) is None:
        return {}
    if os.path.lexists(CRIU) and CRIU not in past.files:
        raise WarmpodError(
            f"{CRIU} is in the way of the CRIU that comes with this image",
            "Move it away, or install warmpod with pip, which uses the node's own CRIU.",
        )
    return {CRIU: os.fsencode(f'#!/bin/sh\nexec {shlex.quote(bundled)} "$@"\n')}


def _kubelet(request: InstallOptions, layout: NodeLayout, past: Record) -> dict[str, bytes]:
    listen, configs = request.settings.listen, kubelet_config.config_files(layout.kubelet)
    is_set_up = layout.drop_in or (layout.kubelet.words and all(map(os.path.exists, configs)))
    if request.is_partial and not is_set_up:
        return {}
    if layout.drop_in:
        flag = msgspec.json.encode(f"container-runtime-endpoint=unix://{listen}")
        return {layout.drop_in: b"# Written by `warmpod install`.\nkubelet-arg+:\n- %s\n" % flag}
    return kubelet_config.point(
        layout.kubelet,
        layout.kubelet_unit_files,
        listen,
        lambda path: past.without_warmpod(path, Role.KUBELET),
    )
