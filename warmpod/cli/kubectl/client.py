"""Reach the API server by running kubectl, so that every kind of login works as it does there."""

import functools
import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

import msgspec

from warmpod.api.errors import WarmpodError, printable, quoted
from warmpod.kube import objects
from warmpod.kube.api import ApiError, Json
from warmpod.kube.objects import DONE, REPORTS, REQUESTS, Order, Request, SnapshotReport

_REFUSAL = re.compile(r"Error from server \((\w+)\): (.*)", re.DOTALL)
_CODES = {"Forbidden": HTTPStatus.FORBIDDEN, "NotFound": HTTPStatus.NOT_FOUND}
_RIGHT = re.compile(r'cannot (\w+) resource "([^"]+)"')
# How many nodes are asked at once.
AT_ONCE = 16
# Seconds: for a node to take a request, and to finish it.
_PICKUP, _LIMIT = 45, 7300


class _List(msgspec.Struct):
    items: list[msgspec.Raw]


class Client:
    """`flags` are kubectl's own. Its methods raise ApiError if the API server refuses."""

    def __init__(self, flags: list[str], namespace: str) -> None:
        self._flags, self._namespace = flags, namespace

    @functools.cached_property
    def namespace(self) -> str:
        query = "--output=jsonpath={.contexts[0].context.namespace}"
        found = self._namespace
        with suppress(ApiError):
            found = found or self.run("config", "view", "--minify", query).decode()
        return found or "default"

    def run(self, *words: str, stdin: bytes = b"") -> bytes:
        try:
            done = subprocess.run(
                ["kubectl", *self._flags, *words], input=stdin, capture_output=True
            )
        except FileNotFoundError:
            raise WarmpodError("kubectl is not on the PATH") from None
        if not done.returncode:
            return done.stdout
        said = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
        kind, text = found.groups() if (found := _REFUSAL.search(said)) else ("", said)
        if right := _RIGHT.search(text):
            text += f". It needs the verb {right[1]} on the resource {right[2]}"
        elif "could not find the requested resource" in text:
            text = "the cluster lacks warmpod's resources; install the chart, or its cluster.yaml"
        raise ApiError(text, _CODES.get(kind, 0))

    def get(self, path: str) -> Json:
        return msgspec.json.decode(self.run("get", "--raw", path), type=Json)

    def reports(self, namespace: str) -> list[SnapshotReport]:
        """Of all namespaces if that is empty. One that cannot be read hides no other."""
        found, data = [], self.run("get", "--raw", objects.path(REPORTS, namespace))
        for item in msgspec.json.decode(data, type=_List).items:
            with suppress(ValueError):
                found.append(msgspec.json.decode(item, type=SnapshotReport))
        return found

    @contextmanager
    def request(self, namespace: str, order: Order, is_for_node: bool = True) -> Iterator[str]:
        """Yields its name, and deletes it afterwards."""
        labels = {objects.NODE_LABEL: objects.label_of(order.node)} if is_for_node else {}
        name = f"{order.action.value}-{os.urandom(6).hex()}"
        about = {"apiVersion": objects.API_VERSION, "kind": "SnapshotRequest"}
        body = about | {"metadata": {"name": name, "labels": labels}, "spec": order}
        place = objects.path(REQUESTS, namespace)
        self.run("create", "--raw", place, "-f", "-", stdin=msgspec.json.encode(body))
        try:
            yield name
        finally:
            with suppress(ApiError):
                self.run("delete", "--raw", objects.path(REQUESTS, namespace, name))

    def ask(self, namespace: str, order: Order) -> tuple[Any, str]:
        """The node's answer: its fields, and its text."""
        with self.request(namespace, order) as name:
            began, path = time.monotonic(), objects.path(REQUESTS, namespace, name)
            while (status := msgspec.convert(self.get(path), Request).status).phase != DONE:
                if (waited := time.monotonic() - began) > (_LIMIT if status.phase else _PICKUP):
                    raise WarmpodError(
                        f"Node {quoted(order.node)} has not answered in {waited:.0f} s",
                        "Check that it is up, and runs this release of warmpod.",
                    )
                time.sleep(min(5, max(0.3, waited / 10)))
        if status.error:
            raise WarmpodError(f"On {printable(order.node)}: {lines(status.error).rstrip('.')}")
        fields, text = status.result
        return fields, lines(text)


def lines(text: str) -> str:
    return "\n".join(printable(line, 2000) for line in text.splitlines())
