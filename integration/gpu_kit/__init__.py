"""A kit that tests warmpod on a GPU machine with no network. See docs/dev/gpu-kit.md."""
