"""Puts an idle container to sleep in place, and wakes it."""
