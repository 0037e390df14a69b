"""What `instrument()` chose for this process. The layers above fill it in."""

from asyncio import _get_running_loop
from collections.abc import Callable

from instrumentation.core import forks
from instrumentation.core.errors import PolicyError
from instrumentation.core.events import Observer
from instrumentation.core.ledger import Ledger
from instrumentation.core.memory import MemoryLedger
from instrumentation.core.policy import Policy
from instrumentation.core.request import Price

observer = Observer()
policy = Policy()
ledger: Ledger = MemoryLedger()
ledger_named = False
service = ""
price: Callable[[str], Price | None] = lambda model: None  # noqa: E731
set_up: Callable[[], None] = lambda: None  # Calls `instrument()` if nobody has.  # noqa: E731

process = object()  # Another object after a fork.


def named_ledger(feature: str) -> Ledger:
    """The ledger, for features that would silently give each worker its own allowance on the default one."""
    set_up()
    if not ledger_named:
        raise PolicyError(
            f"{feature} needs a ledger that all your processes share: set RUNBUDGET_LEDGER or call "
            'instrument(ledger="sqlite:///budgets.db"). For a single process, name "memory://".'
        )
    return ledger


def may_block() -> bool:
    """False on an event loop's thread."""
    return _get_running_loop() is None


def _after_fork() -> None:
    global process
    process = object()
    if isinstance(ledger, MemoryLedger):
        ledger.after_fork()


forks.register(after_in_child=_after_fork)
