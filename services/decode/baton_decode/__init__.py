"""The decode service: reserves blocks, pulls KV into them and streams tokens."""
