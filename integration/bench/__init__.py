"""make bench. docs/dev/benchmark.md gives the method."""
