"""How a pipeline is cut up: its sharding points, its head, body and tail, and its lengths."""
