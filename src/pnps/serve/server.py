"""The listening socket, and graceful shutdown."""

import asyncio
import ipaddress
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pnps.errors import PnpsError
from pnps.serve.limits import RequestError
from pnps.serve.uploads import ErrorResponse

SHUTDOWN_TIMEOUT_SECONDS = 25  # Kubernetes kills a process after 30 seconds.
STALL_TIMEOUT_SECONDS = 3  # Docker kills a process after 10 seconds.


def serve(
    app: ASGIApp,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    allowed_hosts: Sequence[str] = (),
    on_listening: Callable[[str], object] = lambda url: None,
) -> None:
    """Serve `app` until SIGTERM or SIGINT, finish the requests in progress, and return.

    On a loopback address, the Host header must name this machine or one of `allowed_hosts`. That
    prevents DNS rebinding, by which any website could reach the server through a browser.
    """
    with _translate_socket_errors(host, port):
        family, address = _resolve_host(host)
        listener = socket.create_server((address, port), family=family)
    with listener:
        # Connections inherit this. Without it, each response waits 40 ms for a delayed ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if allowed_hosts or is_loopback(address):
            names = ["localhost", host, address, *allowed_hosts]
            app = TrustedHostMiddleware(app, [_format_host(name) for name in names])
        config = uvicorn.Config(
            ShutdownMiddleware(app, lambda: server.should_exit),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        server: uvicorn.Server = uvicorn.Server(config)
        # Uvicorn raises the signal again after its shutdown, which would give a failure status.
        signals = (signal.SIGINT, signal.SIGTERM)
        handlers = {number: signal.signal(number, server.handle_exit) for number in signals}
        try:
            on_listening(f"http://{_format_host(address)}:{listener.getsockname()[1]}")
            server.run([listener])
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def is_loopback(host: str) -> bool:
    """Return whether `serve` would listen on a loopback address for `host`."""
    with _translate_socket_errors(host):
        return ipaddress.ip_address(_resolve_host(host)[1]).is_loopback


def _resolve_host(host: str) -> tuple[socket.AddressFamily, str]:
    if ":" in host:
        return socket.AF_INET6, str(ipaddress.IPv6Address(host.strip("[]")))
    return socket.AF_INET, socket.gethostbyname(host)


def _format_host(host: str) -> str:
    return f"[{host.strip('[]')}]" if ":" in host else host


@contextmanager
def _translate_socket_errors(host: str, port: int | None = None) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError, ValueError) as error:
        endpoint = host if port is None else f"{host}, port {port}"
        raise PnpsError(
            f"Cannot listen on {endpoint} ({error}): choose another --host or --port."
        ) from None


class ShutdownMiddleware:
    """During shutdown, responds with status 503 to a stalled upload or a cancelled request."""

    def __init__(self, app: ASGIApp, is_stopping: Callable[[], bool]) -> None:
        self._app, self._is_stopping = app, is_stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_responded = False

        async def receive_message() -> Message:
            while True:
                with suppress(TimeoutError):
                    return await asyncio.wait_for(receive(), STALL_TIMEOUT_SECONDS)
                if self._is_stopping():
                    raise asyncio.CancelledError

        async def send_message(message: Message) -> None:
            nonlocal has_responded
            has_responded = True
            await send(message)

        try:
            await self._app(scope, receive_message, send_message)
        except asyncio.CancelledError:  # Uvicorn would send status 500, and log a traceback.
            if not has_responded:
                error = RequestError(503, "The server is stopping: send the request again.")
                await ErrorResponse(error, has_unread_body=False)(scope, receive, send)
