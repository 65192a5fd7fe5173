"""Runs llguidance grammars: in a worker to mask tokens, and before that in a process of the scheduler's, on trial."""
