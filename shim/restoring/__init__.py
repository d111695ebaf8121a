"""Restore a container from a snapshot."""
