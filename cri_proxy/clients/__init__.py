"""What the proxy asks of containerd and of the API server."""
