"""The stubs of Baton's public gRPC API."""
