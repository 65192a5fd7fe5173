"""Checkpoints, their configs and weights, and the decoder."""
