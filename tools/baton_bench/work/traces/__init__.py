"""Reads traces, also as spreadsheets and editors save them, a line at a time."""
