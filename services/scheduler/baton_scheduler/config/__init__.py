"""The `--config` file. docs/tenants.md has the format."""
