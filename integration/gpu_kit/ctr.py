"""The calls of `ctr`'s checkpoint and restore, through the wrapper. It has no loader."""

from contextlib import contextmanager

from integration.gpu_kit import containers, observe, proxy, servers, steps, stubs
from integration.gpu_kit.containers import TO_RESTORE, TO_START, Container
from warmpod.lifecycle.timings import Clock


def stage(run):
    with run.step("set-up", 10, TO_START):
        containers.enter(run)
        stubs.install(run, ["memory-cgroup"])
        wrapper = proxy.Proxy(proxy.settings_for(run, "state")).wrapper
        donor = Container(run, "donor", wrapper)
    if not run.passed("set-up"):
        return
    with run.step("cold start", 60, TO_START) as found:
        clock = Clock()
        donor.start()
        answer = found["answer"] = donor.ask()
        found["phases"] = servers.cold_phases(answer, clock)
        servers.require_sound(answer)
    if not run.passed("cold start"):
        return
    with run.step("capture", 60, TO_RESTORE) as found, _criu_flags(run, "dump") as flags:
        donor.ask("/release")
        clock = Clock()
        donor.call("pause")
        try:
            donor.call("checkpoint", "--leave-running", *flags)
        finally:
            donor.call("resume")
        clock("checkpoint")
        found.update(phases=clock.phases, peak_memory=observe.peak_memory(donor.cgroup))
    with run.step("the donor goes on", 15):
        donor.ask("/allocate")
        servers.require_same(answer, donor.ask())
        donor.remove()
    if run.passed("capture"):
        with run.step("restore", 60, TO_RESTORE) as found, _criu_flags(run, "restore") as flags:
            _restore(Container(run, "replica", wrapper), flags, answer, found)


def _restore(replica, flags, answer, found):
    clock = Clock()
    replica.launch("restore", "--detach", *flags)
    clock("restore")
    replica.ask("/allocate")
    found["answer"] = replica.ask()
    clock("first answer")
    found["phases"] = clock.phases
    servers.require_same(answer, found["answer"])


@contextmanager
def _criu_flags(run, action):
    images, work = run.work.scratch / "images", run.work.scratch / "criu"
    with run.criu_log_kept_on_failure(work / f"{action}.log"):
        yield ["--image-path", images, "--work-path", work, "--file-locks", "--ext-unix-sk"]


if __name__ == "__main__":
    steps.run(stage)
