"""Puts hooks around real calls, to inject faults. The calls themselves still happen."""

import contextlib
import errno
import importlib
import itertools
import os
import pkgutil

import saga_overlay_backends.local as local
from saga_overlay.backend import Backend, Session
from saga_overlay_backends.local import _system

WRITES = {
    "create",
    "pwrite",
    "write",
    "ftruncate",
    "rename",
    "rename_with",
    "link",
    "unlink",
    "mkdir",
    "rmdir",
    "fchmod",
    "utime",
}
OTHERS = {"open", "stat", "fstat", "read", "pread", "listdir", "listxattr", "dup", "fsync"}


class Hooks:
    def __init__(self):
        self.hook = None

    def around(self, name, call, *args, **kwargs):
        hook = self.hook
        if hook is None:
            return call(*args, **kwargs)
        return hook(name, args, lambda: call(*args, **kwargs))

    @contextlib.contextmanager
    def hooked(self, hook):
        """``hook(name, args, proceed)`` stands in for each call."""
        self.hook = hook
        try:
            yield hook
        finally:
            self.hook = None

    def once(self, name, *, nth=1, before=None, after=None):
        """Run ``before`` or ``after`` at the ``nth`` call of one name."""
        counter = itertools.count(1)

        def hook(called, args, proceed):
            if called != name or next(counter) != nth:
                return proceed()
            if before:
                before()
            result = proceed()
            if after:
                after()
            return result

        return self.hooked(hook)


class SystemCalls(Hooks):
    """The system calls of the local backend, and of nothing else."""

    def __init__(self, monkeypatch):
        super().__init__()
        hooks, rename_with = self, _system.rename_with

        class Os:
            def __getattr__(self, name):
                real = getattr(os, name)
                if name not in WRITES | OTHERS:
                    return real

                def call(*args, **kwargs):
                    creates = name == "open" and args[1] & os.O_CREAT
                    return hooks.around("create" if creates else name, real, *args, **kwargs)

                return call

        def rename(*args):
            if not self.flags_work:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            return self.around("rename_with", rename_with, *args)

        self.flags_work = True
        monkeypatch.setattr(_system, "rename_with", rename)
        for module in pkgutil.iter_modules(local.__path__, f"{local.__name__}."):
            monkeypatch.setattr(importlib.import_module(module.name), "os", Os(), raising=False)


class BackendCalls(Hooks):
    """Every method of the backend contract. Closing always works, as it does for a dead process."""

    def wrap(self, inner):
        contract = Backend if isinstance(inner, Backend) else Session

        def forward(name):
            def method(_, *args, **kwargs):
                result = self.around(name, getattr(inner, name), *args, **kwargs)
                return self.wrap(result) if isinstance(result, Session) else result

            return method

        members = {name: forward(name) for name in contract.__abstractmethods__}
        for name in ("close", "locate", "location", "capabilities"):
            if hasattr(inner, name):
                members[name] = property(lambda _, name=name: getattr(inner, name))
        return type("Hooked", (contract,), members)()


class Fault:
    """Fails call number ``n``, before or after it takes effect, and ``for_good`` all later ones."""

    def __init__(self, n, *, after=False, for_good=False):
        self.n, self.after, self.for_good = n, after, for_good
        self.counter = itertools.count()
        self.fired = None

    def __call__(self, name, args, proceed):
        number = next(self.counter)
        if number < self.n or (number > self.n and not self.for_good):
            return proceed()
        if number == self.n:
            self.fired = name
            if self.after:
                result = proceed()
                if name in ("open", "create", "dup") and isinstance(result, int):
                    os.close(result)
                elif hasattr(result, "close"):
                    result.close()
        return fail()


def fail(code=errno.EIO):
    raise OSError(code, os.strerror(code))


def raising(error):
    def throw(*_):
        raise error

    return throw
