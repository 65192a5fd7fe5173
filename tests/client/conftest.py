from tests.support.clients import connect

__all__ = ["connect"]
