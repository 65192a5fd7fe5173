"""Runs the batcher's plans on a device."""
