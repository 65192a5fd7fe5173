"""What `baton bench` sends and `baton plan` simulates: built-in work and replayed traces."""
