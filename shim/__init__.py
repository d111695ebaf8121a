"""The runtime wrapper and the worker processes that capture and restore one container."""
