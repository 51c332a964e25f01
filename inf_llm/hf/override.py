"""Wraps one method of one object, reversibly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Override:
    """Calls `around(original, *args, **kwargs)`. An object and not a closure, so the model can be deep-copied.

    Forward hooks would not do: PEFT calls `forward` directly, which skips them.
    """

    def __init__(self, target: Any, name: str, around: Callable[..., Any]) -> None:
        # accelerate keeps the real forward under a second name, and moves it between the two.
        self._names = ("_old_forward", name) if name == "forward" else (name,)
        slot = next(candidate for candidate in self._names if hasattr(target, candidate))
        self.__wrapped__ = getattr(target, slot)
        self._target, self._was_own = target, slot in vars(target)
        self._around: Callable[..., Any] | None = around
        vars(target)[slot] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """Whoever has kept a reference meanwhile reaches the original through it."""
        self._around = None
        attributes = vars(self._target)
        for name in self._names:
            if attributes.get(name) is self:
                attributes[name] = self.__wrapped__
                if name == self._names[-1] and not self._was_own:
                    del attributes[name]
