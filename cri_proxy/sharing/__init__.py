"""Fetches, uploads and leases in the cluster's shared store."""
