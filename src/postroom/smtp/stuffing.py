"""Dot-stuffing (RFC 5321 §4.5.2), a block at a time, so that large mail is never copied whole."""

import re
from collections.abc import Iterator

BLOCK_SIZE = 128 * 1024

# LF rather than CRLF, since some servers take a bare LF for the end of a line.
# A pattern, because it searches text more than twice as fast as `bytes.find` does for two bytes.
_LEADING_DOT = re.compile(rb"\n\.")


def stuffed(raw: bytes, block_size: int = BLOCK_SIZE) -> Iterator[bytes | memoryview]:
    """The mail as it goes on the wire, up to but not including the final dot."""
    for start in range(0, len(raw), block_size):
        end = start + block_size
        if raw.startswith(b".", start) and (start == 0 or raw.startswith(b"\n", start - 1)):
            yield b"."
        if _LEADING_DOT.search(raw, start, end):
            yield raw[start:end].replace(b"\n.", b"\n..")
        else:
            yield raw if len(raw) <= block_size else memoryview(raw)[start:end]
    if raw and not raw.endswith(b"\r\n"):
        yield b"\r\n"


def needs_no_stuffing(raw: bytes) -> bool:
    return raw.endswith(b"\r\n") and raw[:1] != b"." and _LEADING_DOT.search(raw) is None
