"""A real Kubernetes node made of namespaces. See docs/testing.md."""
