"""Real processes, really killed."""

import gc
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import traceback
import warnings

from saga_overlay import sync
from tests.support.faults import WRITES

COMMAND = [sys.executable, "-m", "saga_overlay"]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def start(work):
    # The child must not collect the parent's garbage: that may wait for a native thread it lacks.
    gc.disable()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The parent has idle threads.
        pid = os.fork()
    if pid == 0:
        gc.freeze()
    gc.enable()
    if pid == 0:
        code = 1
        try:
            work()
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    return pid


def was_killed(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), f"the child failed with {code}"
    return code != 0


def killed_at_write(calls, n, work):
    """Run ``work`` in a child that dies before write ``n``. False if it has fewer writes."""
    counter = itertools.count()

    def hook(name, args, proceed):
        if name in WRITES and next(counter) == n:
            if name in ("pwrite", "write"):
                getattr(os, name)(args[0], args[1][: len(args[1]) // 2], *args[2:])
            die()
        return proceed()

    with calls.hooked(hook):
        pid = start(work)
    return was_killed(pid)


def crash(root, work, **options):
    """Leave a transaction that died after ``work(tx)`` and a publish."""

    def child():
        with sync.transaction(root, **options) as tx:
            work(tx)
            tx.publish()
            die()

    assert was_killed(start(child))


def as_nobody(root, work):
    """Run ``work()`` in a child without root's privileges."""

    def child():
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid(65534)
            os.setuid(65534)
        work()

    sync.overlay_digest(root)  # Imports what the child may no longer be allowed to read.
    with sync.open_store(root, read_only=True):
        assert not was_killed(start(child))


def cli(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def cli_json(*words, **options):
    done = cli(*words, "--json", **options)
    answer = json.loads(done.stdout)
    assert (answer["format"], answer["exit_code"]) == (1, done.returncode)
    return answer


def paste(printed, shell="sh", environment=(), **options):
    """Run the first command that a message suggests, as a person would."""
    [line, *_] = re.findall(r"(?:with|run): (saga-overlay .*)", printed)
    line = shlex.join(COMMAND) + line.removeprefix("saga-overlay")
    options["env"] = os.environ | dict(environment)
    return subprocess.run([shell, "-c", line], capture_output=True, text=True, **options)
