"""The parts of the `chaos`, `pause`, `soak` and `growth` benchmarks. docs/chaos.md has their method."""
