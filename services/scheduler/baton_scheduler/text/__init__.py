"""From text to token ids and back. Nothing here knows of gRPC or HTTP."""
