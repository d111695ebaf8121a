"""Moves snapshots between nodes: encrypts, pushes, finds, pulls and verifies them."""
