"""The URL, API key and limits of each provider."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from pnps.errors import PnpsError


@dataclass(frozen=True)
class Provider:
    url: str
    url_variable: str
    key_variable: str | None
    response_format: str = "json_schema"  # The strictest that the provider documents.
    batch_size: int = 100  # Classes per request, for a reply of about 1,000 tokens.


_GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/openai/"
_DEEPSEEK_URL, _ANTHROPIC_URL = "https://api.deepseek.com", "https://api.anthropic.com/v1/"
PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "deepseek": Provider(_DEEPSEEK_URL, "PNPS_DEEPSEEK_URL", "DEEPSEEK_API_KEY", "json_object"),
    "gemini": Provider(_GEMINI_URL, "PNPS_GEMINI_URL", "GEMINI_API_KEY"),
    "anthropic": Provider(_ANTHROPIC_URL, "PNPS_ANTHROPIC_URL", "ANTHROPIC_API_KEY"),
    # Ollama silently truncates to its default context of 4,096 tokens, which /v1 cannot raise.
    "ollama": Provider("http://localhost:11434/v1", "PNPS_OLLAMA_URL", None, batch_size=25),
}


@dataclass(frozen=True)
class Endpoint:
    spec: str
    model: str
    provider: Provider
    url: str = field(repr=False)
    key: str = field(repr=False)

    @property
    def is_loopback(self) -> bool:
        pattern = r"(.+\.)?localhost\.?|127(\.\d+){3}|0\.0\.0\.0|::1?"
        return bool(re.fullmatch(pattern, urlsplit(self.url).hostname or ""))


def check_llm(spec: str) -> Endpoint:
    """Validate PROVIDER/MODEL and its environment variables, without sending a request."""
    name, _, model = spec.partition("/")
    if not (model and (provider := PROVIDERS.get(name))):
        raise PnpsError(
            f"llm={spec!r} is not PROVIDER/MODEL, such as openai/gpt-4o. "
            f"The providers are {', '.join(PROVIDERS)}."
        )
    url = os.environ.get(provider.url_variable, "").strip() or provider.url
    key = os.environ.get(provider.key_variable, "").strip() if provider.key_variable else ""
    if provider.key_variable and not key and url == provider.url:  # Other servers may need no key.
        raise PnpsError(f"{spec} needs an API key. Set {provider.key_variable}.")
    if not (key.isascii() and key.isprintable()):
        raise PnpsError(f"{provider.key_variable} is not printable ASCII. Set it again.")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return Endpoint(spec, model, provider, url, key)
    raise PnpsError(f"{provider.url_variable} is not a URL such as http://localhost:8000/v1.")
