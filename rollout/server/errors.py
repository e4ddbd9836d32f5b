"""Errors in OpenAI's shape, and in Anthropic's."""

import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from rollout.errors import PromptTooLong, RolloutError

logger = logging.getLogger(__name__)
RETRY_AFTER_SECONDS = 2
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
ANTHROPIC_TYPES = {408: "timeout_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if status in (429, 503) else {}
        kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    @property
    def anthropic_body(self) -> dict[str, Any]:
        error = self.body["error"]
        # Anthropic's agents look for these words, and not for a code.
        opening = "prompt is too long: " if error["code"] == "context_length_exceeded" else ""
        kind = ANTHROPIC_TYPES.get(self.status, error["type"])
        details = {"details": {"error_code": error["code"]}} if error["code"] else {}
        return {"type": "error", "error": {"type": kind, "message": opening + error["message"], **details}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLong():  # agents shorten their history when they see this code
            return ApiError(400, str(error), "context_length_exceeded")
        case RolloutError():
            return ApiError(400, str(error))
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.")
        case ValidationError():
            # Of a parameter's possible shapes, the one that fitted furthest.
            first = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
            place = ".".join(map(str, first["loc"]))[:200]
            return ApiError(
                400, f"{place or 'The body'}: {first['msg'][:500]}.", param=place.partition(".")[0] or None
            )
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the cause.")
