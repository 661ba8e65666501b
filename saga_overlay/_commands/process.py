"""A command, and its run under a supervisor."""

from __future__ import annotations

import contextlib
import marshal
import math
import os
import select
import selectors
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Final, NamedTuple, TypeAlias

from saga_overlay._model.errors import InvalidInputError, StorageError, UnsupportedError

_Word: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Command: TypeAlias = _Word | Sequence[_Word]
Stream: TypeAlias = int | IO[Any] | None

_SUPERVISOR: Final = str(Path(__file__).with_name("supervisor.py"))
_READ_AT_ONCE: Final = 1 << 16
#: Seconds, in place of a wait without end.
_LONG: Final = 3600.0


class NoEntranceError(UnsupportedError):
    """overlayfs could not be set up, so the command has not begun."""


class Launch(NamedTuple):
    """Without ``words``, only the entrance is tried."""

    words: list[str]
    cwd: str
    env: dict[str, str]
    entrance: tuple[str, tuple[object, ...]] | None = None


class Options(NamedTuple):
    """As in ``subprocess``."""

    input: bytes | None = None
    stdin: Stream = None
    stdout: Stream = subprocess.PIPE
    stderr: Stream = subprocess.PIPE
    start_new_session: bool = False
    pass_fds: Sequence[int] = ()
    umask: int = -1
    #: How many bytes of each stream are kept. The rest is read and dropped.
    most: int = sys.maxsize
    #: Seconds after which it is stopped.
    timeout: float = math.inf


class Process:
    """:meth:`run` blocks. Any thread may call the other methods."""

    def __init__(
        self, command: Command, env: Mapping[str, str] | None, options: Options | None = None
    ) -> None:
        self.command = command
        self.words = _words(command)
        self.env = _environment(os.environ if env is None else env)
        self._options = options = options or Options()
        if options.input is not None and options.stdin is not None:
            raise InvalidInputError("give either input or stdin, and not both")
        if not isinstance(options.input, bytes | bytearray | memoryview | None):
            raise InvalidInputError("input must be bytes; encode it")
        if not isinstance(options.umask, int):
            raise InvalidInputError("umask must be a number, such as 0o022")
        #: What has been read from its pipes, also if it was stopped.
        self.stdout = bytearray() if options.stdout == subprocess.PIPE else None
        self.stderr = bytearray() if options.stderr == subprocess.PIPE else None
        self.has_timed_out = False
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self._said = bytearray()
        self._stopped = self._was_signalled = False

    def signal(self, number: int) -> bool:
        """False if the command is not running. As with ``kill``, 0 only asks that."""
        with self._lock:
            if self._control is None:
                return False
            self._was_signalled = True
            with contextlib.suppress(OSError):
                self._control.send(bytes([number]))
            return True

    def stop(self) -> None:
        """Kill all its processes, now or as soon as there are any."""
        with self._lock:
            self._stopped = True
            if self._control is not None:
                with contextlib.suppress(OSError):
                    self._control.shutdown(socket.SHUT_WR)

    def result(self, code: int) -> subprocess.CompletedProcess[bytes]:
        out, err = (None if data is None else bytes(data) for data in (self.stdout, self.stderr))
        return subprocess.CompletedProcess(self.command, code, out, err)

    def run(self, launch: Launch) -> int:
        """Its exit code, once none of its processes is left. ``OSError`` if it cannot start."""
        self._said = bytearray()
        ours, theirs = socket.socketpair()
        with ours, theirs, self._start(theirs) as supervisor:
            theirs.close()
            try:
                self._send(ours, launch)
                self._pump(supervisor, ours)
            finally:
                with self._lock:
                    self._control = None
                    ours.close()
        match self._said.decode().split(" ", 3):
            case ["exit", code]:
                self.has_timed_out &= int(code) < 0
                return int(code)
            case ["failed", "enter", code, what]:
                self._stopped |= self._was_signalled  # A second attempt would miss that signal.
                raise NoEntranceError(f"this process cannot {what}: {os.strerror(int(code))}")
            case ["failed", stage, code, _]:
                name = launch.cwd if stage == "chdir" else self.words[0]
                raise OSError(int(code), os.strerror(int(code)), name)
        if self._stopped or supervisor.returncode < 0:
            return -9
        raise StorageError(
            f"the supervisor of the command failed with code {supervisor.returncode}; "
            f"check that {sys.executable!r} is a Python that this user can run"
        )

    def _start(self, control: socket.socket) -> subprocess.Popen[bytes]:
        options, numbers = self._options, (control.fileno(), os.getpid())
        try:
            return subprocess.Popen(
                [sys.executable or "", "-I", "-S", _SUPERVISOR, *map(str, numbers)],
                bufsize=0,
                stdin=options.stdin if options.input is None else subprocess.PIPE,
                stdout=options.stdout,
                stderr=options.stderr,
                pass_fds=[control.fileno(), *options.pass_fds],
            )
        except OSError as error:
            raise UnsupportedError(
                f"cannot start {sys.executable!r} to supervise the command: {error.strerror}"
            ) from error

    def _send(self, control: socket.socket, launch: Launch) -> None:
        # As bytes, since the supervisor may decode names in another way.
        request = marshal.dumps(
            {
                "words": [os.fsencode(word) for word in launch.words],
                "cwd": os.fsencode(launch.cwd),
                "env": {os.fsencode(key): os.fsencode(text) for key, text in launch.env.items()},
                "entrance": launch.entrance,
                "session": bool(self._options.start_new_session),
                "umask": self._options.umask,
            }
        )
        with contextlib.suppress(ConnectionError):
            if not self._stopped:
                control.sendall(len(request).to_bytes(8, "big") + request)
        with self._lock:
            self._control = control
        if self._stopped:
            self.stop()

    def _pump(self, supervisor: subprocess.Popen[bytes], control: socket.socket) -> None:
        """Until the supervisor ends. The pipes may never, if a process is beyond its reach."""
        unsent, is_over = memoryview(self._options.input or b""), False
        with selectors.PollSelector() as selector:
            selector.register(control, selectors.EVENT_READ)
            for pipe, kept in (supervisor.stdout, self.stdout), (supervisor.stderr, self.stderr):
                if pipe is not None:
                    selector.register(pipe, selectors.EVENT_READ, kept)
            if (feed := supervisor.stdin) is not None:
                selector.register(feed, selectors.EVENT_WRITE)
            deadline = time.monotonic() + self._options.timeout
            while selector.get_map():
                if (left := deadline - time.monotonic()) <= 0 and not is_over:
                    self.has_timed_out, deadline = True, math.inf
                    self.stop()
                if not (ready := selector.select(0 if is_over else min(left, _LONG))) and is_over:
                    break
                for key, _ in ready:
                    if feed is not None and key.fileobj is feed:
                        if not (unsent := _feed(key.fd, unsent)):
                            selector.unregister(feed)
                            feed.close()
                    elif not (data := _read(key.fd)):
                        selector.unregister(key.fileobj)
                        is_over |= key.fileobj is control
                    elif key.fileobj is control:
                        self._said += data
                    else:
                        key.data.extend(data[: self._options.most - len(key.data)])


def _feed(pipe: int, data: memoryview) -> memoryview:
    """What is left to send. A command need not read all its input."""
    try:
        return data[os.write(pipe, data[: select.PIPE_BUF]) :]
    except BrokenPipeError:
        return data[:0]


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _READ_AT_ONCE)
    except ConnectionError:
        return b""


def _words(command: Command) -> list[str]:
    try:
        if isinstance(command, str | bytes):
            words = ["/bin/sh", "-c", os.fsdecode(command)]
        else:
            given = [command] if isinstance(command, os.PathLike) else command
            words = [os.fsdecode(word) for word in given]
        if words and words[0] and not any(b"\0" in os.fsencode(word) for word in words):
            return words
    except (TypeError, UnicodeError):
        pass
    raise InvalidInputError(
        "a command must be a list of a program and its arguments, or one string for the shell, "
        "without NUL"
    )


def _environment(given: Mapping[str, str]) -> dict[str, str]:
    with contextlib.suppress(TypeError, AttributeError, UnicodeError):
        env = {os.fsdecode(name): os.fsdecode(text) for name, text in given.items()}
        if all(n and "=" not in n and b"\0" not in os.fsencode(n + t) for n, t in env.items()):
            return env
    raise InvalidInputError("env must map names without '=' to text, both without NUL")
