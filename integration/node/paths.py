"""Where the node keeps its files, on the host and inside."""

import os
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("WARMPOD_NODE_CACHE") or "/var/cache/warmpod-node")

# Built once and kept.
SOFTWARE = CACHE / "software"

# The node that this process starts or enters. Only second.py sets the variable.
IS_SECOND = "WARMPOD_IS_SECOND_NODE"
NAME = "second" if IS_SECOND in os.environ else "node"

# Each of pytest's parallel workers has nodes of its own.
SUFFIX = f"-{worker}" if (worker := os.environ.get("PYTEST_XDIST_WORKER")) else ""

# That node while it runs; removed by `down`.
STATE = CACHE / f"{NAME}{SUFFIX}"
RECORD = STATE / "node.json"
LOGS = STATE / "var/log"

# As the node sees them.
INSIDE_REPO = "/opt/src"
INSIDE_SOFTWARE = "/opt/software"
INSIDE_VENV = "/opt/warmpod"
INSIDE_ENV = {
    "PATH": f"{INSIDE_VENV}/bin:/usr/local/bin:/usr/sbin:/usr/bin",
    "HOME": "/root",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANG": "C.UTF-8",
    "KUBECONFIG": "/etc/kubernetes/admin.conf",
}
