"""Send one chat request, and convert each failure to a one-line error without the API key."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import openai
from pydantic_core import from_json

from pnps.errors import PnpsError
from pnps.prompts.llm.providers import PROVIDERS, Endpoint
from pnps.prompts.llm.replies import InvalidReplyError

_RESPONSE_FORMATS = ("json_schema", "json_object", "text")
_MAX_RETRIES = 4
# The client reads x-stainless-raw-response back from the request.
_ALLOWED_HEADER = re.compile(
    "accept(-encoding)?|authorization|content-(length|type)|host|user-agent|x-stainless-raw-.*"
)
# Local servers accept any word as a key, such as "ollama", and a reply may contain that word.
_MIN_SECRET_LENGTH = 12
_FIX_BY_STATUS = {
    402: "Add credit to the account, then run again: valid replies are cached.",
    403: "Check that the account, its region and its key may use this model.",
    429: "Check your quota or wait, then run again: valid replies are cached.",
    500: "Wait, then run again: valid replies are cached.",
}


class Connection:
    """A thread-safe connection to one endpoint."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._host = urlsplit(endpoint.url).netloc.rpartition("@")[2]
        self._format_index = _RESPONSE_FORMATS.index(endpoint.provider.response_format)
        request_hooks = [] if endpoint.provider is PROVIDERS["openai"] else [_remove_openai_headers]
        key = endpoint.key or "none"  # With an empty key, the client would read OPENAI_API_KEY.
        self.client = openai.OpenAI(
            api_key=key,
            base_url=endpoint.url,
            default_headers={"Authorization": f"Bearer {key}"},
            timeout=openai.Timeout(timeout, connect=min(timeout, 10.0)),
            max_retries=_MAX_RETRIES,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not endpoint.is_loopback,  # HTTP_PROXY would apply to localhost too.
                event_hooks={"request": request_hooks, "response": [_normalize_error_response]},
            ),
        )

    def complete_chat(self, messages: Sequence[object], schema: Mapping[str, object]) -> str:
        """Return the reply's text. Raise `InvalidReplyError` if another attempt may succeed."""
        try:
            body = self._post_request(messages, schema)
        except openai.APIError as error:
            # Not chained: the error contains the request, and the server may have echoed the key.
            raise PnpsError(self._format_error(error)) from None
        match body:
            case {"choices": [{"message": dict(message), **choice}, *_]}:
                text, refusal = message.get("content") or "", message.get("refusal")
            case _:
                raise InvalidReplyError(f"the response of {self._host} is not a chat completion")
        if isinstance(text, list):  # Content parts, which may include the model's reasoning.
            parts = [part for part in text if isinstance(part, dict)]
            text = "".join(str(part.get("text")) for part in parts if part.get("type") == "text")
            refusal = refusal or "".join(str(part.get("refusal") or "") for part in parts)
        if refusal or choice.get("finish_reason") == "content_filter":
            raise PnpsError(
                f"{self._endpoint.spec} refused: {self._quote_text(refusal or 'content filter')}. "
                "Change the class names or --context, or use another model."
            )
        if choice.get("finish_reason") == "length":
            raise InvalidReplyError("the reply was truncated at the model's length limit")
        if not (isinstance(text, str) and text.strip()):
            raise InvalidReplyError("the reply is empty")
        if len(self._endpoint.key) >= _MIN_SECRET_LENGTH and self._endpoint.key in text:
            raise InvalidReplyError("the reply contains the API key")
        return text

    def _post_request(self, messages: Any, schema: Mapping[str, object]) -> object:
        """Use the strictest response format that the server accepts, and remember it."""
        index = self._format_index
        while True:
            response_format: Any = {"type": (name := _RESPONSE_FORMATS[index])}
            if name == "json_schema":
                response_format[name] = {"name": "reply", "strict": True, "schema": schema}
            try:
                # No temperature or max_tokens, because reasoning models reject both.
                response = self.client.chat.completions.with_raw_response.create(
                    model=self._endpoint.model,
                    messages=messages,
                    response_format=openai.omit if name == "text" else response_format,
                )
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if name == "text" or _is_invalid_key(error):
                    raise
                index += 1
            else:
                self._format_index = index
                return _parse_body(response.http_response)

    def _format_error(self, error: openai.APIError) -> str:
        server, provider = f"{self._endpoint.spec} at {self._host}", self._endpoint.provider
        if isinstance(error, openai.APITimeoutError):
            return f"{server} timed out with llm_timeout={self._timeout:g}. Raise that setting."
        if not isinstance(error, openai.APIStatusError):
            return f"Cannot reach {server}. Check the connection, and {provider.url_variable}."
        if _is_invalid_key(error):  # The server's message often quotes a part of the key.
            fix = provider.key_variable or "OPENAI_API_KEY and OPENAI_BASE_URL, and use openai/"
            return f"{server} rejected the API key ({error.status_code}). Set {fix}."
        message = _find_error(error.response).get("message") or error.response.text
        default_fix = f"Check the model's name and {provider.url_variable}."
        fix = _FIX_BY_STATUS.get(min(error.status_code, 500), default_fix)
        return f"{server} returned error {error.status_code}: {self._quote_text(message)}. {fix}"

    def _quote_text(self, server_text: object) -> str:
        """Shorten and quote `server_text`, without the key or a masked form of it."""
        text = str(server_text).replace(self._endpoint.key or "***", "***")
        return repr(re.sub(r"[\w-]*\*{3,}[\w-]*", "***", text[:1000])[:200])


def _remove_openai_headers(request: Any) -> None:
    """The client adds headers from OPENAI_* variables, which other providers must not receive."""
    for name in [name for name in request.headers if not _ALLOWED_HEADER.fullmatch(name)]:
        del request.headers[name]


def _normalize_error_response(response: Any) -> None:
    """Copy an error's status and retry delay from the body to where the client expects them."""
    response.read()
    if (error := _find_error(response)) and response.is_success:  # OpenRouter does this.
        code = str(error.get("code"))
        response.status_code = int(code) if re.fullmatch(r"[45]\d\d", code) else 400
    if delay := re.search(r"'retryDelay': '(\d{1,9})[\d.]*s'", str(error)):  # Gemini's RetryInfo.
        response.headers.setdefault("retry-after", str(int(delay[1]) + 1))


def _parse_body(response: Any) -> object:
    with suppress(ValueError):
        return from_json(response.content)
    return None


def _find_error(response: Any) -> dict[str, object]:
    match _parse_body(response):
        case {"error": error} | [{"error": error}, *_] | {"choices": [{"error": error}]} if error:
            return error if isinstance(error, dict) else {"message": error}
    return {}


def _is_invalid_key(error: openai.APIStatusError) -> bool:
    """Gemini returns 400, not 401, for an invalid key."""
    mentions_key = "api key" in str(error.body).lower()
    return error.status_code == 401 or (error.status_code == 400 and mentions_key)
