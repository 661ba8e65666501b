"""Puts hooks around real calls, to inject faults. The calls themselves still happen."""

import contextlib
import errno
import importlib
import itertools
import os
import pkgutil

import saga_overlay_backends.local as local
from saga_overlay import testing
from saga_overlay_backends.local import _system
from saga_overlay_backends.local._volume import volume_of

WRITES = {
    "create",
    "pwrite",
    "write",
    "ftruncate",
    "rename",
    "rename_with",
    "link",
    "symlink",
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
        #: Set it before a store is opened, to have its file system taken for another kind.
        self.volume = None
        monkeypatch.setattr(_system, "rename_with", rename)
        for info in pkgutil.iter_modules(local.__path__, f"{local.__name__}."):
            module = importlib.import_module(info.name)
            monkeypatch.setattr(module, "os", Os(), raising=False)
            if hasattr(module, "volume_of"):
                monkeypatch.setattr(module, "volume_of", lambda at: self.volume or volume_of(at))


class BackendCalls(Hooks):
    """Every method of the backend contract. Closing always works, as it does for a dead process."""

    def wrap(self, inner):
        return testing.FaultyBackend(
            inner, lambda *call: self.hook(*call) if self.hook else call[2]()
        )


class Fault:
    """Also for system calls, whose result may be a descriptor to close."""

    def __init__(self, n, *, after=False, for_good=False):
        self._fault, self.for_good = testing.Fault(n, after=after, for_good=for_good), for_good

    @property
    def fired(self):
        return self._fault.fired

    def __call__(self, name, args, proceed):
        results = []
        try:
            return self._fault(name, args, lambda: results.append(proceed()) or results[0])
        except OSError:
            if name in ("open", "create", "dup") and results and isinstance(results[0], int):
                os.close(results[0])
            raise


def fail(code=errno.EIO):
    raise OSError(code, os.strerror(code))


def raising(error):
    def throw(*_):
        raise error

    return throw
