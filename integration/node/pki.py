"""The cluster's certificates and kubeconfigs. Runs inside the node."""

import json
import subprocess
from pathlib import Path

FOLDER = Path("/etc/kubernetes")
ADDRESS = "10.87.0.1"
SECOND_ADDRESS = "10.87.0.2"
USERS = {
    "admin": "/O=system:masters/CN=admin",
    "kubelet": "/O=system:nodes/CN=system:node:node",
    "second": "/O=system:nodes/CN=system:node:second",
}
# As in an old cluster, there are no key identifiers, which Python 3.13 asks for by default.
_OPENSSL = "[req]\nx509_extensions=e\n[e]\nsubjectKeyIdentifier=none\nauthorityKeyIdentifier=none\n"
# For a kubelet that logs in as on EKS.
TOKEN = "token-of-the-node"


def _issue(name, subject, *options):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    files = ["-keyout", FOLDER / f"{name}.key", "-out", FOLDER / f"{name}.crt"]
    command = ["openssl", "req", "-x509", "-days", "365", "-subj", subject, *key, *files, *options]
    command += ["-config", "/dev/stdin"]
    subprocess.run(command, input=_OPENSSL.encode(), check=True, capture_output=True)


def create():
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "tokens.csv").write_text(f"{TOKEN},system:node:node,1,system:nodes\n")
    is_ca = ["-addext", "basicConstraints=critical,CA:TRUE"]
    _issue("ca", "/CN=warmpod-node", "-addext", "keyUsage=critical,keyCertSign", *is_ca)
    signed = ["-CA", FOLDER / "ca.crt", "-CAkey", FOLDER / "ca.key"]
    signed += ["-addext", "basicConstraints=CA:FALSE"]
    names = f"subjectAltName=IP:127.0.0.1,IP:{ADDRESS},DNS:node"
    _issue("server", "/CN=node", *signed, "-addext", names)
    for user, subject in USERS.items():
        _issue(user, subject, *signed)
        cluster = {"server": f"https://{ADDRESS}:6443", "certificate-authority": f"{FOLDER}/ca.crt"}
        login = {"client-certificate": f"{FOLDER}/{user}.crt", "client-key": f"{FOLDER}/{user}.key"}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "node", "cluster": cluster}],
            "users": [{"name": user, "user": login}],
            "contexts": [{"name": "node", "context": {"cluster": "node", "user": user}}],
            "current-context": "node",
        }
        (FOLDER / f"{user}.conf").write_text(json.dumps(kubeconfig))
