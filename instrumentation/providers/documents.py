"""Reads, measures and edits JSON bodies, touching as little of a large one as it can."""

import json
import re
import unicodedata
from functools import lru_cache
from typing import Any

from jiter import from_json

Json = dict[str, Any]

# What code that expects one shape of JSON raises when it is given another.
MALFORMED = (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError)

_SCALAR = re.compile(rb"\s*:\s*(-?\d+|null|false)(?=\s*[,}])")
_OBJECT = re.compile(rb"\s*:\s*\{")
_ESCAPES = re.compile(rb"\\(?:\\|u....(?:\\u....)*+)")  # With escaped backslashes, which may come before a "u".
_ESCAPED_LETTER = re.compile(rb"\\u00[4-7]")  # It could hide a key.
_ASCII = bytes(range(128))
_LABELS = frozenset({"type", "role", "id", "finish_reason", "finishReason", "status", "logprobs", "obfuscation"})
_LARGE_BODY = 32_768
_SLICE = 1024  # Normalising takes quadratic time on a long run of combining marks.


def parse(content: bytes) -> Any:
    """None if it isn't JSON."""
    try:
        return from_json(content, cache_mode=len(content) >= _LARGE_BODY and "keys")  # Values may be prompts.
    except ValueError:
        return None


def to_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def encode(value: Any) -> bytes:
    return to_text(value).encode()


def either(document: Json, camel: str, snake: str) -> Any:
    """Google's APIs take both spellings of a field."""
    return document.get(camel) or document.get(snake)


def text_size(text: str) -> int:
    """The most tokens that a text can be: its UTF-8 bytes, before or after a tokenizer's NFKC normalisation."""
    if text.isascii():
        return len(text)
    slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
    return sum(max(len(each.encode()), len(unicodedata.normalize("NFKC", each).encode())) for each in slices)


def body_size(body: bytes) -> int:
    """The `text_size` of a whole body, with escaped characters at their real size."""
    size = len(body)
    if not body.isascii():
        wide = body.translate(None, _ASCII)
        size += text_size(wide.decode()) - len(wide)
    if b"\\" in body and (escapes := b"".join(_ESCAPES.findall(body))):
        size += text_size(from_json(b'"%b"' % escapes)) - len(escapes)
    return size


def value_size(value: Any) -> int:
    """About the `text_size` of a value's JSON, without making it."""
    if type(value) is str:
        return text_size(value) + 2
    if type(value) is dict:
        return sum([text_size(key) + 4 + value_size(each) for key, each in value.items()]) + 1
    if type(value) is list:
        return sum(map(value_size, value)) + len(value) + 1
    return len(str(value))


def generated_size(value: Any) -> int:
    """The bytes in a part of a reply that the model wrote, leaving out the labels around them."""
    if type(value) is str:
        return len(value.encode())
    if type(value) is list:
        return sum(map(generated_size, value))
    if type(value) is dict:
        return sum(
            value_size(each) if key in ("args", "input") else generated_size(each)
            for key, each in value.items()
            if key not in _LABELS
        )
    return 0


def with_field_added(body: bytes, key: str, value: int) -> bytes:
    """For an object that has fields, and not this one."""
    return _with_ending(body, _ending(key, value))


@lru_cache(maxsize=64)
def _ending(key: str, value: int) -> bytes:
    return b',"%b":%d}' % (key.encode(), value)


def with_fields(body: bytes, document: Json, changes: dict[tuple[str, ...], int]) -> bytes:
    """The body with these fields set. Each is named by a key, or by the key of an object and a key in that."""
    edited = body
    for path, value in changes.items():
        spliced = _splice(edited, document, path, b"true" if value is True else b"%d" % value)
        if spliced is None:
            return _rewrite(document, changes)
        edited = spliced
    return edited


def _splice(body: bytes, document: Json, path: tuple[str, ...], value: bytes) -> bytes | None:
    outer, key = path[0], path[-1]
    field = b'"%b":%b' % (key.encode(), value)
    if outer not in document:
        if len(path) > 1:
            field = b'"%b":{%b}' % (outer.encode(), field)
        return _with_ending(body, b",%b}" % field if document else field + b"}")
    holder = document[outer] if len(path) > 1 else document
    if type(holder) is not dict:
        return None
    if key in holder:
        old = _after_only(body, key, _SCALAR)
        return old and b"".join((body[: old.start(1)], value, body[old.end() :]))
    brace = _after_only(body, outer, _OBJECT)
    return brace and b"".join((body[: brace.end()], field, b"," if holder else b"", body[brace.end() :]))


def _with_ending(body: bytes, ending: bytes) -> bytes:
    """Puts it in place of the closing brace. A large body is copied only once."""
    if len(body) < _LARGE_BODY:
        return body.rstrip()[:-1] + ending
    return b"".join((memoryview(body)[: body.rindex(b"}")], ending))


def _after_only(body: bytes, key: str, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
    """Matches after the key, unless it occurs again: a tool's schema may have a field of the same name."""
    quoted = b'"%b"' % key.encode()
    start = body.find(quoted)
    end = start + len(quoted)
    is_only = start >= 0 and body.find(quoted, end) < 0 and not _ESCAPED_LETTER.search(body)
    return pattern.match(body, end) if is_only else None


def _rewrite(document: Json, changes: dict[tuple[str, ...], int]) -> bytes:
    edited = dict(document)
    for (outer, *inner), value in changes.items():
        edited[outer] = {**(edited.get(outer) or {}), inner[0]: value} if inner else value
    return encode(edited)
