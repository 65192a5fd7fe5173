"""Services that join a server after its start, which grpcio itself does not allow."""

from collections.abc import Iterable
from typing import Any

import grpc


class LateServices(grpc.GenericRpcHandler):
    """Stands in for the server in a generated `add_..._to_server`. Make it before the server starts."""

    def __init__(self, server: grpc.aio.Server) -> None:
        self._handlers: list[grpc.GenericRpcHandler] = []
        server.add_generic_rpc_handlers((self,))

    def add_generic_rpc_handlers(self, handlers: Iterable[grpc.GenericRpcHandler]) -> None:
        self._handlers += handlers

    def add_registered_method_handlers(self, service_name: str, handlers: object) -> None:
        """Only a quicker way to the same handlers."""

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        return next(filter(None, (handler.service(handler_call_details) for handler in self._handlers)), None)
