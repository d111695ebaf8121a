"""Settings, errors, the snapshot key, the format and the store."""
