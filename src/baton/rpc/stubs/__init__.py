"""Stubs of baton.internal.v1, written by `make generated`."""
