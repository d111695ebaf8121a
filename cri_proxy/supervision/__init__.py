"""One supervisor for each container, which owns all that warmpod does to it."""
