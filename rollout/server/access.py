"""Who may call the server."""

import ipaddress
import secrets

from starlette.requests import Request

from rollout.server.errors import ApiError

OPEN_PATHS = ("/health",)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def given_keys(request: Request) -> list[str]:
    """OpenAI's clients send a bearer token. Anthropic's send one too, or x-api-key, or both."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return [key for key in (request.headers.get("x-api-key"), scheme.lower() == "bearer" and token) if key]


def require_access(request: Request, api_key: str | None) -> None:
    if request.scope["path"] in OPEN_PATHS:
        return
    if api_key:
        if not any(
            secrets.compare_digest(key.encode("latin-1"), api_key.encode()) for key in given_keys(request)
        ):
            raise ApiError(
                401,
                "Send the server's API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
                "invalid_api_key",
            )
    elif "origin" in request.headers or not is_loopback(request.url.hostname):
        # A web page could otherwise reach the control routes through its visitor's browser.
        raise ApiError(403, "Without api_key, this server answers no browser and no other host name.")
