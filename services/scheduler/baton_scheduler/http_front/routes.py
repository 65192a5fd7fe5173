"""Every HTTP route."""

import time
from concurrent.futures import Executor

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from baton_scheduler.errors import NoWorker, ShuttingDown, UnknownModel
from baton_scheduler.http_front.access import RequireKey
from baton_scheduler.http_front.body import BodyReader
from baton_scheduler.http_front.chat_request import translate_chat
from baton_scheduler.http_front.choices import ChatChoice, TextChoice
from baton_scheduler.http_front.completion_request import translate_completion
from baton_scheduler.http_front.errors import UnknownRoute, WrongMethod, error_response
from baton_scheduler.http_front.exchange import Endpoint
from baton_scheduler.office import Office
from baton_scheduler.status_json import plain
from baton_scheduler.validation import ServedModel


def make_app(office: Office, body_thread: Executor) -> ASGIApp:
    catalog, observatory, created = office.catalog, office.observatory, int(time.time())

    def card(served: ServedModel) -> dict[str, object]:
        return {
            "id": served.name,
            "object": "model",
            "created": created,
            "owned_by": "baton",
            "max_model_len": served.max_model_len,
        }

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card(offer.model) for offer in catalog.offers.values()]})

    async def model(request: Request) -> Response:
        try:
            return JSONResponse(card(catalog.offer(request.path_params["name"]).model))
        except UnknownModel as error:
            return error_response(error)

    async def live(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def health(request: Request) -> Response:
        if observatory.serving:
            return JSONResponse({"status": "ok"})
        if office.journals.draining:
            return error_response(ShuttingDown("the scheduler is shutting down, and takes no new requests"))
        return error_response(NoWorker("no request can be served now; /status lists the workers"))

    async def status(request: Request) -> Response:
        return JSONResponse(plain(observatory.status()))

    async def metrics(request: Request) -> Response:
        return Response(await observatory.page.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def unrouted(request: Request, error: Exception) -> Response:
        path = request.scope["path"][:100]
        if isinstance(error, HTTPException) and error.status_code == 405 and error.headers:
            problem = f"{path} takes {error.headers['Allow']}, and not {request.method[:20]}"
            return error_response(WrongMethod(problem), error.headers)
        paths = ", ".join(route.path_format for route in routes)
        return error_response(UnknownRoute(f"there is no route {path!r}; Baton has {paths}"))

    bodies = BodyReader(body_thread)
    chat = Endpoint("chat_completions", office, bodies, translate_chat, ChatChoice)
    completions = Endpoint("completions", office, bodies, translate_completion, TextChoice)
    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/health/live", live),
        Route("/status", status),
        Route("/metrics", metrics),
    ]
    return RequireKey(Starlette(routes=routes, exception_handlers={HTTPException: unrouted}), office.callers)
