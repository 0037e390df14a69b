"""What is remembered between calls. Each store is bounded and needs no lock: a race can only forget something."""

import re
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from instrumentation.providers.documents import Json
from instrumentation.providers.families import family_of

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_OPENAI_HOST = re.compile(r"(?:^|\.)(?:api\.openai\.com|(?:openai|cognitiveservices|ai)\.azure\.com)(?::443)?$")
_SEARCHING_MODEL = re.compile(r"search|sonar|compound|:online")
_SHELF_PREFIXES = 64
_SHELF_BYTES = 8 * 2**20
_MESSAGE_BYTES = 500  # What a parsed message takes beyond its size as sent.
_PREFIX_SECONDS = 300


class Recent(Generic[_Key, _Value]):
    """Keeps at least the `size` most recently used entries, and at most twice as many."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._new: dict[_Key, _Value] = {}
        self._old: dict[_Key, _Value] = {}

    def get(self, key: _Key) -> _Value | None:
        value = self._new.get(key)
        if value is None and (value := self._old.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: _Key, value: _Value) -> None:
        if len(self._new) >= self._size:
            self._old, self._new = self._new, {}
        self._new[key] = value


class Endpoint:
    """One model in one wire format on one host, and what its replies have taught us."""

    def __init__(self, host: str, format: str, model: str, priced_as: str) -> None:
        self.host = host
        self.family = family_of(model)
        if self.family.name == "other":
            self.family = family_of(priced_as)
        self.at_openai = bool(_OPENAI_HOST.search(host))
        self.at_maker = self.at_openai or host.removesuffix(":443") == "api.anthropic.com"
        # OpenAI's reasoning models reject the older name, and many other servers don't know the newer.
        newer = self.at_openai or (self.family.vocabulary == "o200k_base" and not model.startswith("gpt-4"))
        self.chat_cap_field = "max_completion_tokens" if newer else "max_tokens"
        self.marks_cache = format == "messages" or self.family.name.startswith("claude")  # Writes are opt-in.
        self.searches = bool(_SEARCHING_MODEL.search(model))
        self.takes_cap = True
        self.takes_stream_options = True
        self.most_output = self.family.most_output
        self.window: int | None = None
        self.hidden_tokens = 0  # How far the reported input has been above our bound.
        # An account's settings can put a request that names no tier or region on dearer rates.
        self.may_be_pinned = self.family.name == "claude-regional"
        self.may_be_premium = self.may_be_pinned or self.family.name == "openai"
        self._was_premium = False

    def saw_default_rates(self, premium: bool) -> None:
        self._was_premium |= premium
        self.may_be_premium = self._was_premium or (self.at_maker and self.may_be_premium)


@dataclass(slots=True)
class Prefix:
    """A conversation that the provider has counted."""

    endpoint: Endpoint
    items: list[Any]
    settings: Json
    input_tokens: int
    output_tokens: int


class _Shelf:
    """Conversations that arrived in one spell, and are forgotten together."""

    def __init__(self) -> None:
        self.by_length: dict[int, dict[object, list[Prefix]]] = {}  # And then by a glance at the last item.
        self.count = self.size = 0
        self.expires = monotonic() + _PREFIX_SECONDS


class Prefixes:
    """Recent conversations, on a newer and an older shelf. Comparing them costs a tenth of what hashing them would."""

    def __init__(self) -> None:
        self.shelves: tuple[_Shelf, ...] = ()

    def find(self, endpoint: Endpoint, items: list[Any], settings: Json) -> Prefix | None:
        for shelf in self.shelves:
            for length in sorted(shelf.by_length, reverse=True):
                if length <= len(items) and (prefixes := shelf.by_length[length].get(_glance(items[length - 1]))):
                    start = items[:length]
                    for prefix in prefixes[::-1]:
                        if prefix.endpoint is endpoint and prefix.items == start and prefix.settings == settings:
                            return prefix
        return None

    def add(self, prefix: Prefix, size: int) -> None:
        size += _MESSAGE_BYTES * len(prefix.items)
        if size > _SHELF_BYTES:
            return
        shelves = self.shelves
        shelf = shelves[0] if shelves else None
        if (
            shelf is None
            or shelf.count >= _SHELF_PREFIXES
            or shelf.size + size > _SHELF_BYTES
            or shelf.expires - monotonic() < _PREFIX_SECONDS / 2
        ):
            self.shelves = (shelf := _Shelf(), *shelves[:1])
        shelf.count += 1
        shelf.size += size
        shelf.by_length.setdefault(len(prefix.items), {}).setdefault(_glance(prefix.items[-1]), []).append(prefix)

    def expire(self) -> None:
        shelves = self.shelves
        if shelves and shelves[-1].expires < (now := monotonic()):
            self.shelves = tuple(shelf for shelf in shelves if shelf.expires >= now)


def _glance(item: Any) -> object:
    """The same for equal messages and seldom for others, at a cost that doesn't grow with their size."""
    while item and type(item) is not str:
        if type(item) is list:
            item = item[-1]
        elif type(item) is dict:
            item = item.get("content") or item.get("text") or item.get("parts") or item.get("output")
        else:
            return None
    return (len(item), item[:32], item[-32:]) if item else None


class Stored(NamedTuple):
    """A reply that the server keeps, with its request, for a later one to go on from."""

    tokens: int
    server_work: str | None
    web_searches: int


class Memory:
    def __init__(self) -> None:
        self._endpoints: Recent[tuple[str, str, str], Endpoint] = Recent(512)
        self.prefixes = Prefixes()
        self.stored: Recent[tuple[str, str], Stored] = Recent(4096)  # By host and response id.

    def endpoint(self, host: str, format: str, model: str, priced_as: str) -> Endpoint:
        key = host, format, model
        if (endpoint := self._endpoints.get(key)) is None:
            self._endpoints.put(key, endpoint := Endpoint(*key, priced_as))
        return endpoint
