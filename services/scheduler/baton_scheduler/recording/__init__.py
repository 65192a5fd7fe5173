"""`--record-trace`: live traffic as a trace that `baton bench` can replay. docs/workloads.md has the format."""
