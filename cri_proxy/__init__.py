"""The daemon: forwards CRI calls, decides how containers start, runs captures, and reports."""

import os

# Read when gRPC loads. Its fork handlers would stall every call whenever a child is started.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
