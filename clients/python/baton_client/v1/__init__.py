"""Stubs of baton.v1, written by `make generated`."""
