"""Make a proposal's changes, one service at a time, and roll all of them back if one fails."""

import functools
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from warmpod.api import config
from warmpod.api.errors import WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.installer import cri, edits, health, record, systemd, units
from warmpod.installer.edits import Edit, Role
from warmpod.installer.proposal import LAST_GOOD, Proposal
from warmpod.installer.record import Record
from warmpod.lifecycle import sleep_calls
from warmpod.lifecycle.sleep_calls import SleepCall
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile, locks, parallel
from warmpod.linux.syscalls import closing
from warmpod.shim.starting import wrapper

# Tells the operator what is being done, for as long as it takes.
ShowStep = Callable[[str], AbstractContextManager[object]]

_WAKE_WAIT = 600
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OUR_ROLES = (Role.OURS, Role.SETTINGS, Role.KEY)


class Busy(WarmpodError):
    pass


@contextmanager
def exclusive() -> Iterator[None]:
    with closing(os.open("/run/warmpod-install.lock", os.O_CREAT | os.O_WRONLY, 0o600)) as lock:
        if not locks.take(lock):
            raise Busy("Another install or uninstall is running", "Wait for it.")
        yield


class Install:
    def __init__(self, proposal: Proposal, earlier: Record | None, step: ShowStep, timeout: float):
        self._proposal, self._earlier, self._step, self._timeout = proposal, earlier, step, timeout
        self._settings, self._record = proposal.settings, proposal.record
        # Only what works now is required afterwards.
        self._conditions = cri.conditions(self._settings.containerd)
        address = self._record.kubelet_health
        self._address = address if health.says_healthy(address) else None
        self._had_units = os.path.exists(f"{units.FOLDER}/{units.SERVICE}")
        self._made: list[Edit] = []
        self._restarted: list[str] = []

    def run(self) -> None:
        # A dropped SSH session must not leave the node half-way.
        for number in _SIGNALS:
            signal.signal(number, _interrupted)
        try:
            self._forward()
        except Exception as error:  # noqa: BLE001 - whatever it was, the node gets its files back
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            cause = error.detail if isinstance(error, WarmpodError) else printable(str(error))
            logs = " ".join(f"-u {unit}" for unit in self._restarted or [units.SERVICE])
            try:
                self._roll_back()
            except (WarmpodError, OSError) as second:
                raise WarmpodError(
                    f"The install failed ({cause}), and so did taking it back ({second})",
                    f"This node needs attention. See `journalctl {logs}`.",
                ) from None
            raise WarmpodError(
                f"The install failed, and was taken back: {cause}",
                f"The node is healthy as it was. For the cause, see `journalctl {logs}`.",
            ) from None

    def _forward(self) -> None:
        settings, node = self._settings, self._record
        # First, so that `uninstall` can follow even a power cut.
        record.save(node)
        os.makedirs(settings.state_dir, mode=0o700, exist_ok=True)
        # containerd asks each runtime what it can do when it starts.
        wrapper.install(settings)
        is_changed = self._make(*_OUR_ROLES)
        _enable_units()
        if is_changed or not _passes(lambda: cri.about(settings.listen)):
            with self._step("Starting warmpod"):
                self._restarted.append(units.SERVICE)
                self._restart_proxy()
                self._wait(lambda: cri.version(settings.listen))
        is_shared = node.containerd_unit == node.kubelet_unit
        is_changed = self._make(Role.CONTAINERD, *([Role.KUBELET] if is_shared else []))
        if is_changed or not _passes(self._require_containerd):
            with self._step(f"Restarting {node.containerd_unit}"):
                self._restart(node.containerd_unit)
                self._wait(self._require_containerd)
        is_fresh = is_shared and node.kubelet_unit in self._restarted
        if self._make(Role.KUBELET) or not (is_fresh or health.is_called(settings.listen)):
            with self._step(f"Restarting {node.kubelet_unit}"):
                self._restart(node.kubelet_unit)
        with self._step("Checking that the kubelet is healthy, and calls warmpod"):
            self._wait(lambda: health.require_called(settings.listen))
            self._wait(lambda: health.require_kubelet(node.kubelet_unit, self._address))
        systemd.control("start", units.WATCH)

    def _roll_back(self) -> None:
        apply([edit.reversed() for edit in reversed(self._made)])
        with self._step("Taking the changes back"):
            if self._had_units and units.SERVICE in self._restarted:
                self._restart_proxy()
            for unit in self._restarted:
                if unit != units.SERVICE:
                    systemd.restart(unit)
            # One that requires containerd has stopped along with it.
            systemd.control("start", self._record.kubelet_unit)
            if not self._had_units:
                _remove_units()
            record.save(self._earlier)
            self._wait(lambda: health.require_runtime(self._record.containerd, self._conditions))
            self._wait(lambda: health.require_kubelet(self._record.kubelet_unit, self._address))

    def _make(self, *roles: Role) -> bool:
        due = [e for e in self._proposal.edits if e.role in roles and e not in self._made]
        self._made += due
        apply(due)
        return bool(due)

    def _restart_proxy(self) -> None:
        """The socket stays open meanwhile, unless it is what has changed."""
        if any(edit.path.endswith(units.SOCKET) for edit in self._made):
            systemd.stop(units.SOCKET)
            systemd.stop(units.SERVICE)
        systemd.restart(units.SERVICE)

    def _restart(self, unit: str) -> None:
        self._restarted.append(unit)
        systemd.restart(unit)

    def _require_containerd(self) -> None:
        health.require_runtime(self._settings.listen, self._conditions)
        health.require_handlers(self._settings, self._proposal.handlers)

    def _wait(self, check: Callable[[], object]) -> None:
        health.wait(check, self._timeout)


def install_offline(proposal: Proposal) -> None:
    """Write warmpod's own files alone. Its units edit the node's when the node boots."""
    record.save(proposal.record)
    apply([edit for edit in proposal.edits if edit.role in _OUR_ROLES], may_reload=False)
    _enable_units()


def uninstall(node: Record, changes: list[Edit], step: ShowStep, timeout: float) -> list[str]:
    """Returns the running pods that still have a handler of warmpod's. It can be run again."""
    address = node.kubelet_health if health.says_healthy(node.kubelet_health) else None
    with step("Waking any sleeping pods"):
        _wake_all()
    apply([edit for edit in changes if edit.role not in _OUR_ROLES])
    if not _passes(lambda: cri.version(node.containerd)):
        systemd.restart(node.containerd_unit)
    with step(f"Restarting {node.kubelet_unit}"):
        systemd.restart(node.kubelet_unit)
        health.wait(lambda: health.require_kubelet(node.kubelet_unit, address), timeout)
    if _passes(lambda: health.require_called(node.listen)):
        raise WarmpodError(
            f"The kubelet still calls {node.listen}, so warmpod was left running",
            f"Point it at {node.containerd}, and run this again.",
        )
    with step("Stopping warmpod"):
        _remove_units()
        # Pods may have started meanwhile.
        _wake_all()
        apply([edit for edit in changes if edit.role in _OUR_ROLES])
    health.wait(lambda: cri.routed_pods(node.containerd), timeout)
    pods = cri.routed_pods(node.containerd)
    # Without a pod's handler, containerd can neither restart its containers nor measure them.
    if not pods and node.containerd_unit != node.kubelet_unit:
        with step(f"Restarting {node.containerd_unit}"):
            systemd.restart(node.containerd_unit)
            health.wait(lambda: cri.version(node.containerd), timeout)
    record.save(None)
    return pods


def _wake_all() -> None:
    """Their workers exit afterwards. The config may be wrong, so it takes the last good one."""
    settings = Settings()
    with suppress(WarmpodError):
        settings = config.load(LAST_GOOD)
    folders = list(filter(sleep_calls.has_worker, StateDir.all(settings)))
    leave = functools.partial(sleep_calls.ask, call=SleepCall.UNINSTALL, seconds=_WAKE_WAIT)
    parallel.each(leave, folders, len(folders))


def apply(changes: list[Edit], may_reload: bool = True) -> None:
    for edit in changes:
        # A list that failed half-way is taken back whole, also onto a disk that refused a write.
        if edits.read(edit.path) != edit.after:
            edit.make()
    if may_reload and any(map(needs_reload, changes)):
        systemd.control("daemon-reload")


def needs_reload(edit: Edit) -> bool:
    """A reload sets every container's cgroup afresh, which can cut running ones off from GPUs.

    So it is kept for a changed unit. systemd finds a new one, and forgets a stopped one, by itself.
    """
    return "/systemd/" in edit.path and None not in (edit.before, edit.after)


def _enable_units() -> None:
    """Enable the units as `systemctl enable` would, but without its reload."""
    for name, link in units.links():
        os.makedirs(os.path.dirname(link), exist_ok=True)
        if not os.path.lexists(link):
            os.symlink(f"{units.FOLDER}/{name}", link)


def _remove_units() -> None:
    for name, link in units.links():
        systemd.stop(name)
        atomicfile.remove(link)
        if name == units.FILES:
            with suppress(OSError):
                os.rmdir(os.path.dirname(link))


def _passes(check: Callable[[], object]) -> bool:
    try:
        check()
    except WarmpodError:
        return False
    return True


def _interrupted(number: int, _: object) -> None:
    # Not a WarmpodError, which a wait would take for one more failed try.
    raise RuntimeError(f"it got {signal.Signals(number).name}")
