"""Shared stores for the node: servers in its network, and the credentials where root keeps them."""

import math
import shutil
import socket
from contextlib import ExitStack, contextmanager

from integration import cluster, link, servers
from integration.node import pki, second


def slow_starter(seconds, **more):
    """Its recorded cold start is worth a fetch."""
    return cluster.template("plain", env={"START_SECONDS": str(seconds)}, **more)


@contextmanager
def in_node(server, folder):
    with ExitStack() as stack:
        with cluster.in_network():
            running = stack.enter_context(server(folder, pki.ADDRESS))
        yield running


@contextmanager
def _root_has(folder, name, text):
    (place := cluster.path(f"/root/{folder}")).mkdir()
    (place / name).write_text(text)
    try:
        yield
    finally:
        shutil.rmtree(place)


def aws_config(address, password=servers.PASSWORD):
    return f"""[default]
region = us-east-1
endpoint_url = http://{address}
aws_access_key_id = {servers.USER}
aws_secret_access_key = {password}
"""


@contextmanager
def s3(folder):
    with (
        in_node(servers.s3, folder) as server,
        _root_has(".aws", "config", aws_config(server.address)),
    ):
        yield server


@contextmanager
def reached_through(address, password=servers.PASSWORD):
    config = cluster.path("/root/.aws/config")
    usual = config.read_text()
    config.write_text(aws_config(address, password))
    try:
        yield
    finally:
        config.write_text(usual)


@contextmanager
def linked(server, rate=math.inf):
    """The node reaches the S3 server over a link."""
    host, port = server.address.split(":")
    with cluster.in_network():
        listener = socket.create_server((pki.ADDRESS, 0), backlog=256)
    with (
        link.running(listener, lambda: cluster.connect(host, int(port)), rate) as made,
        reached_through(made.address),
    ):
        yield made


@contextmanager
def registry(folder):
    with (
        in_node(servers.registry, folder) as server,
        _root_has(".docker", "config.json", servers.docker_config(server.address)),
    ):
        yield server


def forget_locally(namespace):
    """As if the next pod had landed on another node."""
    cluster.run("warmpod", "rm", *(found["id"] for found in namespace.snapshots()))


@contextmanager
def second_node(namespace):
    def is_ready():
        conditions = cluster.api("nodes/second").get("status")
        found = conditions.get("conditions", []) if isinstance(conditions, dict) else []
        return any((c["type"], c["status"]) == ("Ready", "True") for c in found)

    try:
        second.run("up")
        cluster.wait_for(is_ready, "the second node")
        yield
    finally:
        second.run("down")
        cluster.kubectl("-n", namespace.name, "delete", "pods", "--all", "--force", "--wait=false")
        cluster.kubectl("delete", "node", "second", "--ignore-not-found")
