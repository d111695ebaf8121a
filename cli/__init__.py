"""Installed nodes start the proxy with `python -m cli`, so this name must stay."""
