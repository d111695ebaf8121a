"""warmpod starts Kubernetes containers from snapshots. Every module is internal."""
