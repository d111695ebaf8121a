"""Files that are mounted into containers. They use the standard library alone."""
