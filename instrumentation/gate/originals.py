"""Spares the gate parsing a large body that an SDK has only just encoded, by keeping what it was made from.

This is for speed alone. Every other body is parsed, as are all those of an SDK version that has no such encoder.
"""

from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from wrapt import register_post_import_hook

from instrumentation.gate.patches import Patches
from instrumentation.providers.documents import Json

_LARGE_BODY = 65_536
_BYTES_PER_VALUE = 256  # Copying costs by the value and parsing by the byte, so a finer body is quicker to parse.
_PAUSE = 15  # After a request that could not be copied, this many are not tried.
_DEEPEST = 32
_SCALARS = frozenset({str, int, float, bool, type(None)})

_latest: tuple[bytes, Json] | None = None  # It needs no lock: a request that loses its place here is parsed.


def install(patches: Patches) -> None:
    for sdk in ("openai", "anthropic"):
        register_post_import_hook(partial(_patch, patches, sdk), f"{sdk}._base_client")


def take(body: bytes) -> Json | None:
    """What parsing these very bytes would give, if that is at hand. Whatever was kept is then gone."""
    global _latest
    latest, _latest = _latest, None
    return latest[1] if latest and latest[0] is body else None


def drop() -> None:
    """For a request that is not a model call, such as a batch. Its prompts must not stay behind."""
    global _latest
    _latest = None


def _patch(patches: Patches, sdk: str, module: ModuleType) -> None:
    original: Any = getattr(module, "openapi_dumps", None)
    recent_size = pause = 0

    def encode(*args: Any, **options: Any) -> Any:
        """It is the copy that is encoded, so no thread can part the two. Only earlier bodies can say if that pays."""
        global _latest
        nonlocal recent_size, pause
        copy = None
        if pause > 0:
            pause -= 1
        elif recent_size >= _LARGE_BODY and patches.active and len(args) == 1 and not options:
            copy = _plain_copy(args[0], recent_size // _BYTES_PER_VALUE)
            pause = _PAUSE if copy is None else 0
        if recent_size >= _LARGE_BODY:
            recent_size -= recent_size // 16
        if copy:
            _latest = (body := original(copy)), copy
        else:
            body = original(*args, **options)
        if type(body) is bytes and len(body) > recent_size:
            recent_size = len(body)
        return body

    # Another library's encoder in its place may write something other than what it is given.
    if patches.active and type(original) is FunctionType and original.__globals__["__name__"] == f"{sdk}._utils._json":
        patches.replace(module, "openapi_dumps", encode)


def _plain_copy(document: Any, most_values: int) -> Json | None:
    """A copy that shares only the texts. None if JSON would change any of it, as it does a tuple or a model."""
    if type(document) is not dict:
        return None
    copy = document.copy()
    level: list[Any] = [copy]
    for _ in range(_DEEPEST):
        most_values -= sum(map(len, level))
        if most_values < 0:
            return None
        below = []
        for part in level:
            pairs, key_kind = (part.items(), str) if type(part) is dict else (enumerate(part), int)
            for key, value in pairs:
                if type(key) is not key_kind:
                    return None
                if (kind := type(value)) not in _SCALARS:
                    if kind is not dict and kind is not list:
                        return None
                    part[key] = value = value.copy()
                    below.append(value)
        if not below:
            return copy
        level = below
    return None
