"""Put warmpod on a node, check the node, and take warmpod out again."""
