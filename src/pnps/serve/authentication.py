"""The bearer token check."""

import hmac
import re

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from pnps.errors import PnpsError
from pnps.serve.deployment import render_index_page
from pnps.serve.limits import RequestError
from pnps.serve.uploads import ErrorResponse


def validate_token(token: str) -> None:
    """Raise `PnpsError` unless `token` can be sent in a header. The message omits its value."""
    if not re.fullmatch(r"[!-~]+", token):
        raise PnpsError(
            "The token is empty, or has a space or a non-ASCII character: use printable ASCII, "
            "such as the output of `openssl rand -hex 32`."
        )


class BearerTokenMiddleware:
    """Responds with status 401 to a request without `token`, on every route but /health."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()
        self._sign_in_page = render_index_page(None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route = scope["path"].removeprefix(scope.get("root_path", ""))
        scheme, _, token = Request(scope).headers.get("authorization", "").partition(" ")
        is_valid = hmac.compare_digest(token.strip().encode(), self._token)
        if route == "/health" or (scheme.lower() == "bearer" and is_valid):
            return await self._app(scope, receive, send)
        response: Response
        if route == "/" and scope["method"] == "GET":
            response = HTMLResponse(self._sign_in_page, 401, {"WWW-Authenticate": "Bearer"})
        else:
            message = "The token is missing or wrong: send the header Authorization: Bearer TOKEN."
            response = ErrorResponse(RequestError(401, message), has_unread_body=True)
        return await response(scope, receive, send)
