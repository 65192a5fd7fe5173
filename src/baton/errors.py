"""Failures that a user can mend."""


class StartError(Exception):
    """Ends a process's start. The message is one sentence that names the cause and says what to do."""
