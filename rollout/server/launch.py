"""The socket and the HTTP server."""

import socket
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette

from rollout.config import ServeConfig
from rollout.errors import RolloutError
from rollout.server.access import is_loopback
from rollout.server.connections import Connection, Connections, room_for_connections
from rollout.server.routes import Routes
from rollout.server.service import Service

SHUTDOWN_SECONDS = 5


def listen(config: ServeConfig) -> socket.socket:
    """Before the model loads, so that a port in use shows at once."""
    if not config.api_key and not is_loopback(config.host):
        raise RolloutError(
            f"host={config.host} is not loopback, so it needs a key. Set ROLLOUT_API_KEY or api_key."
        )
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        raise RolloutError(f"Cannot listen on {config.host}:{config.port}: {error.strerror}.") from None
    # Connections inherit it. Without it, an answer's body waits until its head has been acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(config: ServeConfig, service: Service) -> uvicorn.Server:
    codec = config.text_codec(most_tokens=service.engine.max_model_len)
    return http_server(Routes(config, service, codec).app(), config)


def http_server(app: Starlette, config: ServeConfig, keep_alive_seconds: int = 5) -> uvicorn.Server:
    most = min(config.max_connections, room_for_connections())
    protocol: Any = partial(Connection, Connections(most, config.client_timeout_seconds))
    options = uvicorn.Config(
        app,
        http=protocol,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,  # an agent's episode is known by its real address
        lifespan="off",
        timeout_keep_alive=keep_alive_seconds,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(options)
