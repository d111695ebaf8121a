"""The snapshot format, and the fingerprint that says which containers a snapshot fits."""
