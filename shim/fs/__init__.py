"""A container's files: what it read, what it changed, and putting that back."""
