"""Compares all that a container holds with what is known to survive a dump and a restore."""
