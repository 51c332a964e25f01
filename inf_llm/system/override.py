"""Wraps one method of one object, reversibly."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

Method = Callable[..., Any]  # Of another library's object.
Keywords = dict[str, Any]  # Of a call to one.


class Override:
    """Calls `around(original, *args, **kwargs)`. An object and not a closure, so the model can be deep-copied.

    Forward hooks would not do: PEFT calls `forward` directly, which skips them.
    """

    def __init__(self, target: object, name: str, around: Method) -> None:
        # accelerate keeps the real forward under a second name, and moves it between the two.
        self._names = ("_old_forward", name) if name == "forward" else (name,)
        slot = next(candidate for candidate in self._names if hasattr(target, candidate))
        self._target = target
        self._was_own = slot in vars(target)
        is_the_classes = not self._was_own and hasattr(type(target), slot)
        self._own: Method | None = None if is_the_classes else getattr(target, slot)
        self._around: Method | None = around
        vars(target)[slot] = self

    @property
    @torch.compiler.disable  # It would take the class's method for the object's, which may be this one.
    def __wrapped__(self) -> Method:
        """The class's method is looked up at each call, since a user may replace it at any time."""
        if self._own is not None:
            return self._own
        kind = type(self._target)
        method: Method = getattr(kind, self._names[-1]).__get__(self._target, kind)
        return method

    def __call__(self, /, *args: object, **kwargs: object) -> object:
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


def has_own_forward(module: object) -> bool:
    """Whether someone else has replaced it on this one object. A quicker route would pass theirs over."""
    forward = vars(module).get("forward")
    return not (forward is None or (isinstance(forward, Override) and forward._target is module))


def by_name(method: Method, args: tuple[object, ...], kwargs: Keywords) -> Keywords:
    """A call's arguments, all as keywords."""
    if not args:
        return kwargs
    return dict(zip(inspect.signature(method).parameters, args, strict=False)) | kwargs
