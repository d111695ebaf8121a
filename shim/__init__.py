"""The OCI runtime wrapper: captures or restores one container."""
