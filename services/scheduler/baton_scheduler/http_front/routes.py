"""Every HTTP route."""

import time
from concurrent.futures import Executor

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.rpc.stubs.status_pb2 import GetStatusRequest
from baton_scheduler.coordinator import Coordinator
from baton_scheduler.errors import NoWorker, UnknownModel
from baton_scheduler.fleet_service import FleetService
from baton_scheduler.http_front.body import BodyReader
from baton_scheduler.http_front.chat_request import translate_chat
from baton_scheduler.http_front.choices import ChatChoice, TextChoice
from baton_scheduler.http_front.completion_request import translate_completion
from baton_scheduler.http_front.errors import UnknownRoute, WrongMethod, error_response
from baton_scheduler.http_front.exchange import Endpoint

_WORKER_FIELDS = ("id", "role", "state", "pid", "running", "kv_blocks_total", "kv_blocks_held")


def make_app(coordinator: Coordinator, fleet: FleetService, body_thread: Executor) -> Starlette:
    served = coordinator.model
    card = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "baton",
        "max_model_len": served.max_model_len,
    }

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if (name := request.path_params["name"]) == served.name:
            return JSONResponse(card)
        return error_response(UnknownModel(f"model is {name[:100]!r}, but this server has only {served.name!r}"))

    async def health(request: Request) -> Response:
        if coordinator.serving:
            return JSONResponse({"status": "ok"})
        return error_response(NoWorker("no request can be served now; /status lists the workers"))

    async def status(request: Request) -> Response:
        now = await fleet.GetStatus(GetStatusRequest(), None)
        workers = [{name: getattr(worker, name) for name in _WORKER_FIELDS} for worker in now.workers]
        return JSONResponse({"queued": now.queued, "workers": workers})

    async def unrouted(request: Request, error: Exception) -> Response:
        path = request.scope["path"][:100]
        if isinstance(error, HTTPException) and error.status_code == 405 and error.headers:
            problem = f"{path} takes {error.headers['Allow']}, and not {request.method[:20]}"
            return error_response(WrongMethod(problem), error.headers)
        paths = ", ".join(route.path_format for route in routes)
        return error_response(UnknownRoute(f"there is no route {path!r}; Baton has {paths}"))

    bodies = BodyReader(body_thread)
    routes = [
        Route("/v1/chat/completions", Endpoint(coordinator, bodies, translate_chat, ChatChoice), methods=["POST"]),
        Route("/v1/completions", Endpoint(coordinator, bodies, translate_completion, TextChoice), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/status", status),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: unrouted})
