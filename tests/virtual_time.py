"""An event loop on which hours pass at once, and on which a group of tasks can die as one."""

import asyncio
import contextvars
import selectors

# Tasks inherit it. The callbacks of a dead owner never run, so none of its `finally` blocks do.
OWNER = contextvars.ContextVar("owner", default=None)


class _Selector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return []


class Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock, self.dead, self._parked = _Selector(), set(), []
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:  # noqa: BLE001 - the caller gets it, as from a thread
            future.set_exception(error)
        return future

    def call_soon(self, callback, *arguments, context=None):
        return super().call_soon(self._unless_dead, callback, arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        return super().call_at(when, self._unless_dead, callback, arguments, context=context)

    def _unless_dead(self, callback, arguments):
        if OWNER.get() in self.dead:
            self._parked.append((callback, arguments))
        else:
            callback(*arguments)

    def finish(self):
        """Let every task end, the dead ones too, so that none is left for the garbage collector."""
        self.dead.clear()
        for callback, arguments in self._parked:
            self.call_soon(callback, *arguments)
        while pending := asyncio.all_tasks(self):
            for task in pending:
                task.cancel()
            self.run_until_complete(asyncio.wait(pending, timeout=1))
        self.close()


def run(coroutine):
    loop = Loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.finish()


def as_owner(owner, function, *arguments):
    context = contextvars.copy_context()
    context.run(OWNER.set, owner)
    return context.run(function, *arguments)
