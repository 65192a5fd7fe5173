"""A refusal or failure in OpenAI's shape."""

import json
import math
from collections.abc import Mapping

from starlette.responses import Response

from baton_scheduler import errors

MAX_MESSAGE_CHARS = 2000


class BodyTooLarge(errors.RequestError):
    reason = "BODY_TOO_LARGE"


class BodyTooSlow(errors.RequestError):
    reason = "BODY_TOO_SLOW"


class UnknownRoute(errors.RequestError):
    reason = "UNKNOWN_ROUTE"


class WrongMethod(errors.RequestError):
    reason = "WRONG_METHOD"


_STATUSES: dict[type[errors.RequestError], int] = {
    errors.InvalidRequest: 400,
    errors.ContextExceeded: 400,
    errors.Unauthenticated: 401,
    errors.UnknownModel: 404,
    UnknownRoute: 404,
    WrongMethod: 405,
    BodyTooSlow: 408,
    BodyTooLarge: 413,
    errors.Overloaded: 429,
    errors.RateLimited: 429,
    errors.TooMuchUnread: 429,
    errors.NoWorker: 503,
    errors.ShuttingDown: 503,
}


def error_response(error: errors.RequestError, headers: Mapping[str, str] | None = None) -> Response:
    headers = dict(headers or {})
    if isinstance(error, errors.Overloaded):
        headers["retry-after"] = str(math.ceil(error.retry_after_ms / 1000))
        headers["retry-after-ms"] = str(error.retry_after_ms)  # OpenAI's clients prefer it
    elif isinstance(error, errors.Unauthenticated):
        headers["www-authenticate"] = "Bearer"
    elif isinstance(error, errors.TooMuchUnread | errors.AttemptsExhausted):
        headers["x-should-retry"] = "false"  # OpenAI's clients would otherwise send it again, to the same end
    return Response(error_json(error), _status(error), headers, "application/json")


def error_json(error: errors.RequestError) -> bytes:
    status = _status(error)
    message = str(error)[:MAX_MESSAGE_CHARS].encode(errors="replace").decode()
    details: dict[str, str | None] = {
        "message": message,
        "type": "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error",
        "param": None,
        "code": error.reason.lower(),
    }
    if isinstance(error, errors.InvalidRequest):
        details["param"] = error.field
    if isinstance(error, errors.ContextExceeded):
        # Callers then trim the prompt or take another model. LangChain and LiteLLM know the case by these words.
        details["message"] = f"{message} (the prompt is too long for this request)"
    elif isinstance(error, errors.UnknownModel):
        details |= {"param": "model", "code": "model_not_found"}
    elif isinstance(error, errors.Unauthenticated):
        details["code"] = "invalid_api_key"
    return json.dumps({"error": details}).encode()


def _status(error: errors.RequestError) -> int:
    return _STATUSES.get(type(error), 500)
