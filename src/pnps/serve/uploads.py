"""Reading a request's files within the limits, and rejecting a request whose body is unread."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from pnps.serve.limits import Limits, Quota, RequestError

FIELD_NAME = "files"
_USAGE = f"send each image as a multipart file, as curl -F {FIELD_NAME}=@photo.jpg does."
_LINGER_SECONDS = 5
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class _StrictMultiPartParser(MultiPartParser):
    """Rejects a truncated body, which Starlette accepts without the files after the truncation."""

    _is_complete = False

    def on_end(self) -> None:
        self._is_complete = True

    async def parse(self) -> FormData:
        form = await super().parse()
        if not self._is_complete:
            await form.close()
            raise MultiPartException("The closing boundary is missing.")
        return form


class Upload:
    """One request's body. Its bytes count against `byte_quota` from arrival to the response."""

    def __init__(self, request: Request, limits: Limits, byte_quota: Quota) -> None:
        self._request, self._limits, self._byte_quota = request, limits, byte_quota
        self._byte_count = 0
        self.is_complete = False

    @asynccontextmanager
    async def open_files(self) -> AsyncIterator[list[UploadFile]]:
        """Receive the body and yield its files, or raise `RequestError`."""
        form = FormData()
        try:
            form = await self._parse_form()
            files = [part for part in form.getlist(FIELD_NAME) if isinstance(part, UploadFile)]
            if not files or len(files) < len(form.multi_items()):
                raise RequestError(422, f"Expected only files named {FIELD_NAME!r}: {_USAGE}")
            yield files
        finally:
            self._byte_quota.release(self._byte_count)
            await form.close()

    async def _parse_form(self) -> FormData:
        headers, limits = self._request.headers, self._limits
        self._check_size(int(headers.get("content-length", 0)))
        if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise RequestError(422, f"The Content-Type is not multipart/form-data: {_USAGE}")
        parser = _StrictMultiPartParser(
            headers, self._receive_chunks(), max_files=limits.request_files
        )
        try:
            async with asyncio.timeout(limits.upload_seconds):
                return await parser.parse()
        except TimeoutError, ClientDisconnect:
            message = f"The upload did not complete in {limits.upload_seconds:g} s: send it again."
            raise RequestError(408, message) from None
        except (MultiPartException, ValueError) as error:
            if str(error).startswith("Too many files"):
                message = f"The request has over {limits.request_files} files: split it."
                raise RequestError(413, message) from None
            raise RequestError(422, f"The multipart body cannot be parsed: {_USAGE}") from None

    async def _receive_chunks(self) -> AsyncGenerator[bytes]:
        while not self.is_complete:
            message = await self._request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self.is_complete = not message.get("more_body")
            chunk = message.get("body", b"")
            self._check_size(self._byte_count + len(chunk))
            self._byte_quota.acquire(len(chunk))
            self._byte_count += len(chunk)
            yield chunk

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._limits.request_bytes:
            limit = f"{self._limits.request_bytes / 2**20:g} MiB"
            raise RequestError(413, f"The request is over {limit}: send fewer or smaller images.")


class ErrorResponse(JSONResponse):
    """Responds at once, then discards the unread body for up to `_LINGER_SECONDS`.

    Closing a connection with unread bytes resets it, and the client would not receive the status.
    """

    def __init__(self, error: RequestError, *, has_unread_body: bool) -> None:
        headers = {"Connection": "close"} if has_unread_body else {}
        headers |= _ERROR_HEADERS.get(error.status_code, {})
        super().__init__({"detail": str(error)}, error.status_code, headers)
        self._has_unread_body = has_unread_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, headers = self.status_code, self.raw_headers
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while self._has_unread_body and (await receive()).get("more_body"):
                        pass
        finally:
            await send({"type": "http.response.body"})
