"""The stand-in's GPUs, for the tests and the benchmark."""

import json

from integration import cluster
from integration.node import paths
from integration.standin import build, device_plugin

SETTINGS = "/run/stand-in"


def offer():
    if not cluster.path(device_plugin.LIBRARY).exists():
        build.install(cluster.path("/"))
    cluster.path(SETTINGS).mkdir(exist_ok=True)
    # A kubelet that starts removes the sockets of the plugins, which must then register again.
    if not cluster.path(f"{device_plugin.FOLDER}/stand-in.sock").exists():
        plugin = f"{paths.INSIDE_REPO}/integration/standin/device_plugin.py"
        cluster.run("sh", "-c", f"setsid python3 {plugin} >>/var/log/device-plugin.log 2>&1 &")

    def count():
        return int(cluster.api("nodes/node")["status"]["allocatable"].get("nvidia.com/gpu", 0))

    cluster.wait_for(lambda: count() == len(device_plugin.UUIDS), "the GPUs")


def give_next(minors, strategy="nodes"):
    cluster.path(f"{SETTINGS}/next").write_text(json.dumps([strategy, list(minors)]))


def on_gpus(count=1, processes=1, limits=None, program="gpu_user", **more):
    resources = {"limits": {"nvidia.com/gpu": count, **(limits or {})}}
    return cluster.template(program, str(processes), resources=resources, **more)


def column(pod, name):
    return [device[name] for device in pod.get("/devices")]
