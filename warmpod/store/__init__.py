"""The snapshots on this node's own disk."""
