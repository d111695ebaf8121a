"""Capture or checkpoint a container, and recover one whose capture broke off."""
