"""System calls, /proc, cgroups and files. Nothing here knows about snapshots."""
