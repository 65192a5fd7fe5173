"""What `/metrics` shows. docs/observability.md lists it."""
