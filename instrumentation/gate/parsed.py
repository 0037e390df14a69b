"""A reply is parsed once. The gate needs only its usage, and the SDK would then parse all of it again."""

from typing import Any

_PLAIN_PARSERS = ("httpx2._models", "httpx._models")


def hand_over(response: Any, content: bytes, document: Any) -> None:
    """The response's next `json()` returns this document, unless the application has a `json` of its own there."""
    if getattr(response.json, "__module__", None) in _PLAIN_PARSERS:
        response.json = _Parsed(response, content, document).json


class _Parsed:
    """Not a closure, because a response can be pickled."""

    __slots__ = ("_content", "_document", "_response")

    def __init__(self, response: Any, content: bytes, document: Any) -> None:
        self._response = response
        self._content = content
        self._document = document

    def json(self, **options: Any) -> Any:
        response, document, self._document = self._response, self._document, None
        if document is not None:
            del response.json  # Now nothing of ours keeps the response alive.
            if not options and response.content == self._content:  # An event hook may have rewritten it.
                return document
        return type(response).json(response, **options)
