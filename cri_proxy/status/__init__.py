"""Emits the proxy's events, logs, metrics and health."""
