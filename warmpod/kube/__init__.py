"""The Kubernetes API: a client, and the objects that warmpod keeps there."""
