"""Moves the bulk of a container's memory, on many threads, where CRIU would use one."""
