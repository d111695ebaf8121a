"""What the tests expect of a pod, each waiting until it can be known."""

STARTED = ("SnapshotRestored", "SnapshotMiss", "SnapshotFallback")
CAPTURE_ENDED = ("SnapshotCaptured", "SnapshotNotCaptured")


def _is(event, pod, reason, words):
    assert event["reason"] == reason, pod.story()
    for word in words:
        assert word in event["message"], pod.story()


def _runs(pod):
    assert pod.ready().restarts == 0, pod.story()
    return pod


def captured(pod):
    _is(pod.event(*CAPTURE_ENDED), pod, "SnapshotCaptured", ())
    return _runs(pod)


def not_captured(pod, *words):
    _is(pod.event(*CAPTURE_ENDED), pod, "SnapshotNotCaptured", words)
    return _runs(pod)


def restored(pod):
    _is(pod.event(*STARTED), pod, "SnapshotRestored", ())
    return _runs(pod)


def missed(pod, *words):
    _is(pod.event(*STARTED), pod, "SnapshotMiss", words)
    return _runs(pod)


def fell_back(pod, *words):
    _is(pod.event(*STARTED), pod, "SnapshotFallback", words)
    return _runs(pod)


def cloned(namespace, template):
    """A donor and a replica that has the donor's memory."""
    donor = captured(namespace.start(template))
    replica = restored(namespace.start(template))
    assert replica.get("/birth") == donor.get("/birth")
    return donor, replica


def without_warning(pod):
    assert not [event for event in pod.events() if event["type"] == "Warning"], pod.story()
    return pod
