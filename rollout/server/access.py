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


def require_access(request: Request, api_key: str | None) -> None:
    if request.scope["path"] in OPEN_PATHS:
        return
    if api_key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            given.encode("latin-1"), api_key.encode()
        ):
            raise ApiError(
                401, "Send the server's API key as 'Authorization: Bearer KEY'.", "invalid_api_key"
            )
    elif "origin" in request.headers or not is_loopback(request.url.hostname):
        # A web page could otherwise reach the control routes through its visitor's browser.
        raise ApiError(403, "Without api_key, this server answers no browser and no other host name.")
