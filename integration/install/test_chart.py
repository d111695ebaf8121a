"""The chart and its image, with the real helm, on a machine that has no CRIU of its own."""

import base64
import json
import os

from integration import cluster, expect
from integration.machine import image, software, state
from integration.node import paths
from integration.standin import build
from integration.standin.device_plugin import DRIVER_ROOT
from warmpod.transfer import crypto

HELM = f"{paths.INSIDE_SOFTWARE}/helm/bin/helm"
CHART = f"{paths.INSIDE_REPO}/configs/chart"
KEY = base64.b64encode(os.urandom(crypto.KEY_BYTES)).decode()
CONFIG = "# Costs $(WARMPOD_STATE) or $$5, \"they\" say.\n[store]\nmin_free = '1 GB'\n"


def roll_out(**values):
    values["image"] = {"repository": image.TAG.partition(":")[0]}
    command = ["-n", "kube-system", "upgrade", "--install", "warmpod", CHART, "--values=-"]
    cluster.run(HELM, *command, stdin=json.dumps(values))


def await_log(words):
    def log():
        return cluster.run("kubectl", "-n=kube-system", "logs", "ds/warmpod", check=False).stdout

    cluster.wait_for(lambda: words in log(), log, 90, 1)


def await_ready():
    cluster.kubectl("-n", "kube-system", "rollout", "status", "ds/warmpod", "--timeout=90s")


def test_chart_installs_refuses_a_wrong_config_and_uninstalls(chart_image, namespace):
    software.helm()
    cluster.ensure_image(image.TAG, chart_image)
    original = state.files()
    secret = ["secret", "generic", "key", f"--from-literal=cluster.key={KEY}"]
    cluster.kubectl("-n", "kube-system", "create", *secret)
    cluster.kubectl("label", "node", "node", "warmpod.io/install=true")

    roll_out(config=CONFIG, keySecret="key")

    await_log("warmpod is installed")
    await_ready()
    key = cluster.path("/etc/warmpod/cluster.key")
    assert (key.read_text(), key.stat().st_mode & 0o777) == (KEY, 0o600)
    assert cluster.path("/etc/warmpod/config.toml").read_text() == CONFIG
    _, replica = expect.cloned(namespace, cluster.template("plain"))
    assert cluster.warmpod_json("status")["restored"] == 1
    # The bundle has a loader of its own, which knows nothing of the GPU Operator's folder.
    build.driver_root(cluster.path(DRIVER_ROOT))
    findings = json.loads(cluster.run("warmpod", "doctor", "--json", check=False).stdout)
    (gpus,) = (finding for finding in findings if finding["check"] == "GPUs")
    assert (gpus["verdict"], f"{build.VERSION} in {DRIVER_ROOT}/" in gpus["detail"]) == ("ok", True)

    roll_out(config="lisen = 1")

    await_log("unknown key 'lisen'")
    assert cluster.path("/etc/warmpod/config.toml").read_text() == CONFIG

    roll_out(state="absent")

    await_log("warmpod is uninstalled")
    await_ready()
    assert state.files() == original
    assert not cluster.path("/opt/warmpod-image").exists()
    assert replica.execute("echo", "here") == "here\n"
