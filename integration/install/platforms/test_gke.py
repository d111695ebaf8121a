"""As on GKE: the kubelet gets a client certificate from a plugin, and the CA is an old one."""

import pytest

from integration import cluster, expect
from integration.machine import platforms
from integration.node import pki


@pytest.mark.usefixtures("program")
def test_gke(namespace):
    crt, key = (cluster.path(f"{pki.FOLDER}/kubelet.{end}").read_text() for end in ("crt", "key"))
    status = {"clientCertificateData": crt, "clientKeyData": key}
    platforms.log_in_by_plugin("/var/lib/kubelet/kubeconfig", "v1", status)
    early = namespace.start(cluster.template("plain")).ready()

    cluster.run("warmpod", "install")

    platforms.main_job(namespace)
    expect.missed(early, "started before warmpod")
    platforms.write(platforms.PLUGIN, "#!/bin/sh\necho no TPM >&2; exit 1\n", 0o700)
    assert "failed: no TPM" in platforms.doctor()["kubeconfig"]
