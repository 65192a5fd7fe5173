"""StatusService: the status over gRPC, for callers with an API key."""

from baton.rpc.stubs import status_service_pb2, status_service_pb2_grpc
from baton.rpc.stubs.status_pb2 import GetStatusRequest, GetStatusResponse
from baton_scheduler.grpc_access import Context, identify
from baton_scheduler.office import Office

STATUS_SERVICE = status_service_pb2.DESCRIPTOR.services_by_name["StatusService"].full_name


class StatusService(status_service_pb2_grpc.StatusServiceServicer):
    def __init__(self, office: Office) -> None:
        self._office = office

    async def GetStatus(self, request: GetStatusRequest, context: Context) -> GetStatusResponse:
        await identify(self._office.callers, context)
        return self._office.observatory.status()
