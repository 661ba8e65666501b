"""Runs one command: turns signals into a rollback, and errors into a report."""

import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import anyio

import saga_overlay as so
from saga_overlay._cli.credentials import split_options
from saga_overlay._cli.output import ProgressBar, Report, warn
from saga_overlay._cli.signals import Relay, Watchdog, finishes_within
from saga_overlay._model.shell import command_line
from saga_overlay._runtime.interrupts import loop_caller

#: Seconds in which remote storage must answer, or a stopped command no longer waits for it.
_SILENCE, _SILENCE_ONCE_PUBLISHED = 2.0, 5.0
_WRITING = {so.Phase.STAGING, so.Phase.PREPARING, so.Phase.PUBLISHING}


class Run:
    """What a command gets while it runs."""

    def __init__(self, bar: ProgressBar, own_failure: int | None = None) -> None:
        self.bar = bar
        #: The one exit code for all errors, where the others are another program's.
        self.own_failure = own_failure
        #: Set once the outcome is fixed, after which a signal comes too late to change it.
        self.report: Report | None = None
        #: Those in which it runs a transaction of its own.
        self.stores: Sequence[so.Store] = ()
        #: What to say of its work if it is stopped.
        self.if_stopped = "nothing is left half done by this command"
        self._phases = set[so.Phase]()
        self._events = 0

    def on_event(self, event: so.Event) -> None:
        self._phases.add(event.phase)
        self._events += 1
        self.bar.update(event)

    def reporting(self, report: Callable[[so.Commit], Report]) -> Callable[[so.Event], None]:
        """An ``on_event`` that fixes the report as soon as there is a commit."""

        def on_event(event: so.Event) -> None:
            self.on_event(event)
            if event.commit is not None:
                self.report = report(event.commit)

        return on_event

    def is_rolling_back(self) -> bool:
        """After a signal: whether it has something to take back, and a storage that lets it."""
        if not self.stores:
            return not _WRITING.isdisjoint(self._phases)
        backends, events = [store._backend for store in self.stores], self._events
        seconds = _SILENCE_ONCE_PUBLISHED if self._is_half_done() else _SILENCE
        return (
            any(backend.local_root for backend in backends)
            or any(finishes_within(seconds, backend.claimants) for backend in backends)
            or self._events != events
        )

    def stopped(self, by: str, exit_code: int, *, cut_short: bool) -> Report:
        if self.report is not None:
            return self.report
        if not (cut_short and self._is_half_done()):
            return Report.failure("Interrupted", f"stopped by {by}; {self.if_stopped}", exit_code)
        repair = command_line("recover", [store.location for store in self.stores])
        message = (
            f"stopped by {by}, but the storage does not answer, so some files may be new\n"
            f"repair it with: {repair}"
        )
        return Report.failure("Interrupted", message, self.own_failure or 4, commands=[repair])

    def _is_half_done(self) -> bool:
        return so.Phase.PUBLISHING in self._phases and so.Phase.ROLLED_BACK not in self._phases


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            warn(record.getMessage())


def execute(
    command: Callable[[Run], Awaitable[Report]],
    as_json: bool,
    storage_options: Sequence[str] | None = None,
    *,
    relay: Relay | None = None,
    own_failure: int | None = None,
) -> int:
    """The commands that its report suggests get those ``storage_options`` that are no secret."""
    run = Run(ProgressBar(os.isatty(2) and not as_json), own_failure)

    def show(report: Report) -> int:
        run.bar.close()
        return report.with_options(*split_options(storage_options)).show(as_json)

    watchdog = Watchdog(run.is_rolling_back, run.stopped, show)
    watchdog.start(relay)
    logger, handler = logging.getLogger("saga_overlay"), _Warnings()
    logger.addHandler(handler)
    try:
        with contextlib.closing(run.bar):
            anyio.run(_supervise, command, run, watchdog)
    finally:
        logger.removeHandler(handler)
    return watchdog.conclude(run.report)


async def _supervise(
    command: Callable[[Run], Awaitable[Report]], run: Run, watchdog: Watchdog
) -> None:
    async def keep_showing() -> None:
        while True:
            await anyio.sleep(0.1)
            run.bar.refresh()

    call = loop_caller()
    async with anyio.create_task_group() as group:
        with watchdog.cancelling(lambda: call(group.cancel_scope.cancel)):
            group.start_soon(keep_showing)
            try:
                run.report = await command(run)
            except so.SagaError as error:
                report = Report.of_error(error)
                run.report = replace(report, exit_code=run.own_failure or report.exit_code)
        group.cancel_scope.cancel()
