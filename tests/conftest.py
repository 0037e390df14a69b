import gc
import os

import pytest
from hypothesis import settings

import instrumentation as rb
from instrumentation.testing import FakeClock, ScriptedProvider

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_library(monkeypatch):
    """Each test starts as a new program would: not instrumented, and with none of our variables set."""
    for name in [name for name in os.environ if name.startswith("RUNBUDGET_")]:
        monkeypatch.delenv(name)
    yield
    rb.uninstrument()


@pytest.fixture
def provider():
    with ScriptedProvider("ok") as scripted:
        yield scripted


@pytest.fixture
def clock():
    with FakeClock() as fake:
        yield fake


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def events():
    """All that `on_event` hears, with a named memory ledger."""
    heard = []
    rb.instrument(on_event=heard.append, ledger="memory://")
    return heard
