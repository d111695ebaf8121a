"""Work in the background that belongs to no container."""
