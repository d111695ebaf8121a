"""A real Kubernetes node made of namespaces. See docs/dev/testing.md."""
