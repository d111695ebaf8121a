"""The adapters for runc and CRIU, and what the kernel says of a container."""
