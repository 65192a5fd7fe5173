"""The one place that makes gRPC channels and servers, and converts their messages."""
