"""A backend that stands in front of a real one, and fails when it is told to."""

from __future__ import annotations

import abc
import errno
import functools
import inspect
import itertools
import os
from collections.abc import Callable
from typing import Any, TypeAlias, final

from saga_overlay.backend import Backend, Session

Hook: TypeAlias = Callable[[str, tuple[Any, ...], Callable[[], Any]], Any]

#: These always work, as they do for a process that has died.
_UNHOOKED = {"close", "locate", "overlap", "grace", "detach", "diagnose", "modified"}
_UNHOOKED |= {"one_look", "look_ahead"}
#: These count as ``inspect``.
_INSPECTIONS = {"bases", "leaves"}

# A type checker cannot see that the decorator supplies the abstract methods.
_Backend: Any = Backend
_Session: Any = Session


@final
class Fault:
    """A hook that fails call number ``n``, counted from 0, or the ``n``-th one named ``call``.

    With ``after`` the call takes effect first. With ``for_good`` every later call fails too.
    """

    def __init__(
        self, n: int = 0, *, call: str | None = None, after: bool = False, for_good: bool = False
    ) -> None:
        self.n, self.call, self.after, self.for_good = n, call, after, for_good
        #: The name of the call that it failed first.
        self.fired: str | None = None
        self._counter = itertools.count()

    def __call__(self, name: str, args: tuple[Any, ...], proceed: Callable[[], Any]) -> Any:
        if self.call in (None, name) and next(self._counter) == self.n:
            self.fired = name
            if self.after:
                getattr(proceed(), "close", lambda: None)()
        elif not (self.fired and self.for_good):
            return proceed()
        raise OSError(errno.EIO, os.strerror(errno.EIO))


def _forwarding(contract: type) -> Callable[[type[Any]], type[Any]]:
    """Give a class every member of a contract, each passed on to ``self._inner``."""

    def method(name: str) -> Callable[..., Any]:
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            proceed = functools.partial(getattr(self._inner, name), *args, **kwargs)
            backend = self._backend
            if backend.hook is None or name in _UNHOOKED:
                result = proceed()
            else:
                result = backend.hook("inspect" if name in _INSPECTIONS else name, args, proceed)
            return _FaultySession(backend, result) if isinstance(result, Session) else result

        return call

    def attribute(name: str) -> property:
        return property(lambda self: getattr(self._inner, name))

    def decorate(cls: type[Any]) -> type[Any]:
        for name, member in inspect.getmembers(contract):
            if not name.startswith("_"):
                setattr(cls, name, method(name) if callable(member) else attribute(name))
        return abc.update_abstractmethods(cls)

    return decorate


@_forwarding(Session)
class _FaultySession(_Session):  # type: ignore[misc]
    def __init__(self, backend: FaultyBackend, inner: Session) -> None:
        self._backend = backend
        self._inner = inner


@final
@_forwarding(Backend)
class FaultyBackend(_Backend):  # type: ignore[misc]
    """Pass it as a target. ``hook(name, args, proceed)`` stands in for each call of the storage.

    Those are the methods of ``Backend`` and ``Session`` that can fail, and not those of
    ``Retention``. The hook may be changed at any time, and is called from several threads.
    """

    def __init__(self, backend: Backend, hook: Hook | None = None) -> None:
        self._inner = backend
        self._backend = self
        self.hook = hook
        self.capabilities = backend.capabilities
