"""The library's responses, less the work that the gate has already done on them."""

from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any


def with_decoded_stream(library: ModuleType, response: Any, stream: Any) -> Any:
    """A response like this one, whose chunks need not pass through a decoder a second time."""
    stale = (b"content-encoding", b"content-length")
    headers = [pair for pair in response.headers.raw if pair[0].lower() not in stale]
    decoded = _kinds(library).decoded
    return decoded(response.status_code, headers=headers, stream=stream, extensions=response.extensions)


def hand_over(library: ModuleType, response: Any, content: bytes, document: Any) -> None:
    """The response's next `json()` returns this document, unless the application has a parser of its own there."""
    kinds = _kinds(library)
    if type(response) is kinds.plain and getattr(response.json, "__globals__", None) is kinds.namespace:
        response._parsed = [(content, document)]
        response.__class__ = kinds.parsed


@dataclass(slots=True)
class _Kinds:
    decoded: Any
    parsed: Any
    plain: Any  # The library's own.
    namespace: dict[str, Any]  # The globals of that one's methods, unless they have been replaced.


@cache
def _kinds(library: ModuleType) -> _Kinds:
    class Base(library.Response):  # type: ignore[name-defined,misc]
        """It is copied and pickled as the library's own class."""

        def __reduce__(self) -> Any:
            state: Any = self.__getstate__()
            state.pop("_parsed", None)
            return library.Response, (self.status_code,), state

    class Decoded(Base):
        def iter_bytes(self, chunk_size: int | None = None) -> Any:
            return super().iter_bytes(chunk_size) if hasattr(self, "_content") else self.iter_raw(chunk_size)

        def aiter_bytes(self, chunk_size: int | None = None) -> Any:
            return super().aiter_bytes(chunk_size) if hasattr(self, "_content") else self.aiter_raw(chunk_size)

    class Parsed(Base):
        def json(self, **options: Any) -> Any:
            if self._parsed and not options:
                content, document = self._parsed.pop()
                if self.content == content:  # An event hook may have rewritten it.
                    return document
            return super().json(**options)

    return _Kinds(Decoded, Parsed, library.Response, vars(library._models))
