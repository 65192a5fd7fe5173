"""The parts of `benchmarks.scheduler_streams`: what is said, who makes it, and who reads it."""
