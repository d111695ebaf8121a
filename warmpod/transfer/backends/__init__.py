"""Stores that several nodes share: a folder, S3, or an OCI registry."""
