"""Escape user-supplied text for files and terminals."""

import re

_SURROGATES = re.compile("[\ud800-\udfff]")
# Also line separators and bidirectional formatting characters.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_surrogates(text: str) -> str:
    r"""Return valid Unicode, in which an undecodable byte of a file name appears as `\xff`."""
    return _SURROGATES.sub(_escape_match, text)


def escape_control_characters(text: str) -> str:
    r"""Return one line without terminal control sequences: ESC appears as `\x1b`."""
    return _CONTROL_CHARACTERS.sub(_escape_match, escape_surrogates(text))


def _escape_match(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:  # The surrogateescape encoding of a byte.
        return f"\\x{code - 0xDC00:02x}"
    return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}"
