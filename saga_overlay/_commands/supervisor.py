"""A program that runs one command, and ends every process of it when it ends or its caller does.

It reads a request from the socket that its argument names. After that each byte is a signal for the
command, and the end of the stream stops it. It answers with ``exit CODE``, or with
``failed STAGE ERRNO WHAT``.

It starts for each command, so it imports nothing of the library, and little else.
"""

# ``signal`` alone would double the time that it takes to start.
import _signal  # type: ignore[import-not-found]
import ctypes
import marshal
import os
import select
import sys

# From <linux/prctl.h>.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
#: A forked child of the caller can hold the socket open, so the caller's life is checked too.
_CHECK_MILLISECONDS = 200


def main(control: int, caller: int) -> None:
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals() - {_signal.SIGCHLD})
    os.set_inheritable(control, False)
    request = marshal.loads(_read(control, int.from_bytes(_read(control, 8), "big")))
    if entrance := request["entrance"]:
        script, arguments = entrance
        names: dict[str, object] = {}
        with open(script, "rb") as file:
            exec(compile(file.read(), script, "exec"), names)
        try:
            names["enter"](*arguments)  # type: ignore[operator]
        except OSError as error:
            return _say(control, f"failed enter {error.errno} {error.filename}")
    if not request["words"]:
        return _say(control, "exit 0")
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    failure, teller = os.pipe()
    missed = _signal.sigpending()
    if not (command := os.fork()):
        stage = "chdir"
        try:
            for number in missed:  # Such as a Ctrl-C that came before there was a command.
                os.kill(os.getpid(), number)
            # After the mount, or the command would be in the directory beneath it.
            os.chdir(request["cwd"])
            stage = "exec"
            _prepare(request["session"], request["umask"])
            os.execvpe(request["words"][0], request["words"], request["env"])
        except OSError as error:
            os.write(teller, f"failed {stage} {error.errno} ".encode())
        finally:
            os._exit(127)
    try:
        # The command stays in the caller's group, with its terminal. To kill that group must not
        # kill the one that clears up after it.
        os.setpgid(0, 0)
        os.close(teller)
        if not (last_word := os.read(failure, 100).decode()):
            last_word = f"exit {_wait(command, control, woken, caller)}"
    finally:
        _end_all(command)
    return _say(control, last_word)


def _prepare(session: bool, umask: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, _signal.SIGKILL)
    if session:
        os.setsid()
    elif sys.platform != "linux" and not any(map(os.isatty, (0, 1, 2))):
        os.setpgid(0, 0)  # With no subreaper, only a group holds its processes together.
    if umask >= 0:
        os.umask(umask)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these.
        _signal.signal(number, _signal.SIG_DFL)
    if callable(_signal.getsignal(_signal.SIGINT)):
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def _wait(command: int, control: int, woken: int, caller: int) -> int:
    poll = select.poll()
    for descriptor in (control, woken):
        poll.register(descriptor, select.POLLIN)
    while os.getppid() == caller:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command:
                return os.waitstatus_to_exitcode(ended[1])
        for descriptor, _ in poll.poll(_CHECK_MILLISECONDS):
            numbers = _read_some(descriptor)
            if descriptor == control and not numbers:
                _kill(command, _signal.SIGKILL)
                return -int(_signal.SIGKILL)
            for number in numbers if descriptor == control else ():
                _kill(command, number)
    _kill(command, _signal.SIGKILL)
    return -int(_signal.SIGKILL)


def _end_all(command: int) -> None:
    """Each orphan becomes a child of this process, so its number cannot pass to another."""
    if sys.platform != "linux":
        _kill(-command, _signal.SIGKILL)
    else:
        while _has_children() and (killed := [p for p in _children() if _kill(p, _signal.SIGKILL)]):
            for pid in killed:
                os.waitpid(pid, 0)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def _kill(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _read(descriptor: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += _read_some(descriptor, size - len(data)) or sys.exit()
    return data


def _read_some(descriptor: int, most: int = 4096) -> bytes:
    try:
        return os.read(descriptor, most)
    except ConnectionError:
        return b""


def _say(control: int, line: str) -> None:
    try:
        os.write(control, line.encode())
    except ConnectionError:
        return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    os._exit(0)
