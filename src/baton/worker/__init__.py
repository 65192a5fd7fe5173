"""What the prefill and the decode service of a worker share."""
