"""Replacing other libraries' methods, loudly and reversibly."""

from collections.abc import Callable
from functools import wraps
from inspect import iscoroutinefunction
from typing import Any


class GateError(RuntimeError):
    """An installed library lacks what the gate hooks into, so budgets could not be enforced on it."""


class Patches:
    def __init__(self) -> None:
        self.active = True
        self._made: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        """Has `around(original, self, ...)` called in the method's place."""
        original = method_of(owner, name)

        def plain(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self.active else original(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await plain(*args, **kwargs)

        self.replace(owner, name, coroutine if iscoroutinefunction(original) else plain)

    def replace(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """Once `active` is false, the method must do just what the original does."""
        original = method_of(owner, name)
        setattr(owner, name, wraps(original)(method))
        self._made.append((owner, name, original, method))

    def undo(self) -> None:
        self.active = False  # Where another library has since wrapped ours, it has to stay, and now does nothing.
        for owner, name, original, method in reversed(self._made):
            if vars(owner).get(name) is method:
                setattr(owner, name, original)


def method_of(owner: type, name: str) -> Callable[..., Any]:
    method = getattr(owner, name, None)
    if not callable(method):
        raise GateError(
            f"runbudget can't gate this version of {owner.__module__.partition('.')[0]}: it has no "
            f"{owner.__name__}.{name}. Upgrade runbudget, or install an earlier version of that library."
        )
    return method  # type: ignore[no-any-return]
