"""The runtime wrapper, and what it runs when a container is created."""
