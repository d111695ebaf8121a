"""Let containerd's calls return while a long restore goes on.

containerd's shim is locked for all of `create`, and the kubelet gives up on a start after two
minutes. So at the plan's times, `create` returns and then `start` does. Once `create` has returned,
containerd knows the restored process, and a failure costs the container a restart.
"""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from warmpod.lifecycle.plan import RestorePlan
from warmpod.lifecycle.state import Undo
from warmpod.lifecycle.state_dir import StateDir
from warmpod.shim.restoring.wrapper_link import WrapperLink


class Detachment:
    def __init__(
        self,
        folder: StateDir,
        plan: RestorePlan,
        link: WrapperLink,
        give_up_at: Callable[[float], None],
    ) -> None:
        self._folder, self._times = folder, plan.detach
        self._link, self._give_up_at = link, give_up_at
        self._lock, self._ended = threading.Lock(), threading.Event()
        # Whether the kubelet has been told that the container has started.
        self.is_released = False

    def allow(self) -> None:
        """The container's processes exist, and the runtime has written its pid file."""
        threading.Thread(target=self._run, daemon=True).start()

    def end(self) -> None:
        """From now on nothing changes, so the restore can be committed or given up."""
        with self._lock:
            self._ended.set()

    def _run(self) -> None:
        times = self._times
        if times is None:
            return
        self._ended.wait(times.create - time.monotonic())
        with self._lock:
            if self._ended.is_set():
                return
            self._folder.update(
                lambda now: replace(now, undo=now.undo | {Undo.DISCARD}, has_detached=True)
            )
            self._give_up_at(times.limit)
            self._link.detach()
        self._ended.wait(times.start - time.monotonic())
        with self._lock:
            if not self._ended.is_set():
                self.is_released = True
                self._link.release()
