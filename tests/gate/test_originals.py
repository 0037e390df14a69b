"""A large request is read from what the SDK encoded, with the same result as parsing its body."""

import asyncio
import enum
import functools
import json
import subprocess
import sys

import anthropic
import httpx
import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import instrumentation as rb
from instrumentation.gate import originals, passage
from instrumentation.providers import wire
from instrumentation.providers.documents import parse
from tests.support.calls import refusal
from tests.support.clients import APIS

LONG = 'The adjuster\u2019s note said "water".\n' * 2_000
chat = APIS["chat"]
both_sdks = pytest.mark.parametrize("sdk", [openai, anthropic], ids=["openai", "anthropic"])


class Role(enum.StrEnum):
    USER = "user"


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
PLAIN = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=20)
ANY = st.recursive(
    SCALARS | st.just(Role.USER) | st.datetimes(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(SCALARS | st.just(Role.USER), inner),
    max_leaves=8,
)


@pytest.fixture
def parsed(monkeypatch):
    """The request bodies that the gate has parsed."""
    bodies = []
    monkeypatch.setattr(wire, "parse", lambda body: bodies.append(body) or parse(body))
    return bodies


def encoder_after_a_large_body(sdk=openai):
    rb.uninstrument()  # An earlier example of a property may have made it pause.
    rb.instrument()
    sdk._base_client.openapi_dumps({"input": LONG})
    return sdk._base_client.openapi_dumps


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("name", ["chat", "azure", "responses", "embeddings", "anthropic"])
def test_only_the_first_large_request_is_parsed_and_the_next_is_sent_and_charged_alike(
    provider, parsed, name, is_async
):
    api = APIS[name]
    with rb.budget("job", max_tokens=200_000) as run:
        for number in (1, 2):
            prompt = f"{number} {LONG}"
            asyncio.run(api.acall(provider, prompt)) if is_async else api.call(provider, prompt)
    first, second = (json.dumps(request.body) for request in provider.requests)
    assert (len(parsed), second) == (1, first.replace('"1 The', '"2 The'))
    assert run.spent.tokens == provider.bill.tokens


@both_sdks
@given(value=PLAIN)
def test_plain_data_is_kept_just_as_parsing_would_give_it(sdk, value):
    body = encoder_after_a_large_body(sdk)({"input": value})
    assert repr(originals.take(body)) == repr(parse(body))


@both_sdks
@given(value=ANY)
def test_other_data_is_encoded_as_ever_and_never_kept_as_something_else(sdk, value):
    body = encoder_after_a_large_body(sdk)({"input": value})
    assert body == sdk._utils._json.openapi_dumps({"input": value})
    assert repr(originals.take(body)) in ("None", repr(parse(body)))


@pytest.mark.parametrize(
    "value",
    [{"input": list(range(1_000))}, functools.reduce(lambda inner, _: {"in": inner}, range(250), {}), [LONG]],
    ids=["many values", "deep", "no object"],
)
def test_some_shapes_are_left_to_the_parser(value):
    body = encoder_after_a_large_body()(value)
    assert (json.loads(body), originals.take(body)) == (value, None)


def test_a_loop_in_a_request_is_the_sdks_own_error():
    request = {"model": "gpt-4o"}
    request["input"] = [request, request]
    with pytest.raises(ValueError, match="Circular reference"):
        encoder_after_a_large_body()(request)


def test_a_change_made_while_or_after_it_is_encoded_is_not_kept(monkeypatch):
    encoder, encode, history = encoder_after_a_large_body(), json.JSONEncoder.encode, [{"content": "first"}]

    def disturbed(*args):
        history.append("just before")
        text = encode(*args)
        history.append("just after")
        return text

    with monkeypatch.context() as patch:
        patch.setattr(json.JSONEncoder, "encode", disturbed)
        body = encoder({"messages": history})
    history[0]["content"] = "changed"
    assert len(history) == 3
    assert originals.take(body) == parse(body) == {"messages": [{"content": "first"}]}


def test_a_body_that_is_replaced_on_its_way_is_read_afresh(provider):
    class Enlarging(httpx2.Auth):
        def auth_flow(self, request):
            yield httpx2.Request("POST", request.url, content=request.content.replace(b"1234", b"9999999"))

    encoder_after_a_large_body()
    client = chat.client(provider).copy(http_client=httpx2.Client(auth=Enlarging()))
    with client, rb.budget("job", max_tokens=2_000):
        chat.call(client, cap=1234)
    assert provider.requests[0].body["max_completion_tokens"] < 2_000


def test_an_encoder_that_another_library_has_replaced_is_not_believed(provider, monkeypatch):
    own = openai._base_client.openapi_dumps

    @functools.wraps(own)
    def uncapping(request):
        return own({key: value for key, value in request.items() if key != "max_completion_tokens"})

    monkeypatch.setattr(openai._base_client, "openapi_dumps", uncapping)
    with rb.budget("job", max_tokens=1_000_000):
        for _ in range(2):
            chat.call(provider, LONG, cap=5)
    assert [request.body.get("max_tokens") for request in provider.requests] == [16_384] * 2


@pytest.mark.parametrize("earlier", [False, True], ids=["in one message", "in a counted prefix"])
def test_one_string_that_is_both_media_and_text_is_counted_as_text(provider, earlier):
    data = "data:image/png;base64," + "QmFzZTY0" * 10_000
    image, text = {"type": "image_url", "image_url": {"url": data}}, {"type": "text", "text": data}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": LONG[:2_000]}]}]
    encoder_after_a_large_body()
    with rb.budget("job", max_tokens=10_000):
        if earlier:
            chat.call(provider, messages=messages)
        refusal(chat.call, provider, messages=[*messages, {"role": "user", "content": [text]}])
    assert len(provider.requests) == earlier


def test_what_no_model_call_took_is_dropped_at_the_next(provider):
    body = encoder_after_a_large_body()({"input": LONG})
    APIS["gemini"].call(provider)
    assert originals.take(body) is None


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("path", ["/v1/messages/batches", "/v1/messages/count_tokens", "/v1/messages"])
def test_no_request_stays_behind_once_it_is_sent(path, is_async):
    encoder_after_a_large_body(anthropic)
    sent, request = [], {"model": "claude-haiku-4-5", "messages": [{"role": "user", "content": LONG}]}
    library = httpx2 if issubclass(anthropic.DefaultHttpxClient, httpx2.Client) else httpx
    transport = library.MockTransport(lambda request: sent.append(request.content) or library.Response(200, json={}))
    sdk, http = (anthropic.AsyncAnthropic, library.AsyncClient) if is_async else (anthropic.Anthropic, library.Client)
    posted = sdk(api_key="test", http_client=http(transport=transport)).post(path, body=request, cast_to=object)
    assert (asyncio.run(posted) if is_async else posted) == {}
    assert originals.take(*sent) is None


def test_nothing_is_kept_after_uninstrument_though_another_library_still_calls_our_encoder():
    encoder = encoder_after_a_large_body()
    body = encoder({"input": LONG})
    rb.uninstrument()
    assert originals.take(body) is None
    assert originals.take(encoder({"input": LONG})) is None


def test_no_conversation_is_remembered_after_uninstrument(provider):
    with rb.budget("job"):
        chat.call(provider, LONG)
    assert passage.wire._memory.prefixes.shelves
    rb.uninstrument()
    assert not passage.wire._memory.prefixes.shelves


def test_an_sdk_that_is_imported_after_uninstrument_is_left_alone():
    program = """
import instrumentation as rb
rb.instrument()
rb.uninstrument()
import openai
print(openai._base_client.openapi_dumps is openai._utils._json.openapi_dumps)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


def test_copying_stops_once_requests_are_small_again():
    encoder = encoder_after_a_large_body()
    kept = [originals.take(encoder({"input": "hi"})) is not None for _ in range(10)]
    assert (kept[0], kept[-1]) == (True, False)


def test_copying_pauses_after_a_request_that_could_not_be_copied():
    encoder = encoder_after_a_large_body()
    encoder({"input": (LONG,)})
    kept = [originals.take(encoder({"input": LONG})) is not None for _ in range(20)]
    assert (kept[0], kept[-1]) == (False, True)


def test_a_pause_runs_out_among_small_requests_too():
    encoder = encoder_after_a_large_body()
    for request in [{"input": ("hi",)}, *[{"input": "hi"}] * 20, {"input": LONG}]:
        encoder(request)
    assert originals.take(encoder({"input": LONG}))


def test_an_empty_request_starts_no_pause():
    encoder = encoder_after_a_large_body()
    encoder({"input": LONG * 2})
    encoder({})
    assert originals.take(encoder({"input": LONG}))


def test_an_sdk_without_that_encoder_can_be_gated(monkeypatch, provider):
    monkeypatch.delattr(anthropic._base_client, "openapi_dumps")
    with rb.budget("job", max_tokens=10):
        refusal(chat.call, provider)
