"""The `baton` command, which puts processes together."""
