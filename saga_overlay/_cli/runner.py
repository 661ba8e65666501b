"""Runs one command: turns signals into a rollback, and errors into a report."""

import contextlib
import logging
import os
import signal
from collections.abc import Awaitable, Callable

import anyio

import saga_overlay as so
from saga_overlay._cli.output import ProgressBar, Report


class Run:
    """What a command gets while it runs."""

    def __init__(self, bar: ProgressBar) -> None:
        self.on_event = bar.update
        #: Set once the outcome is fixed, after which a signal comes too late to change it.
        self.report: Report | None = None


def execute(command: Callable[[Run], Awaitable[Report]], as_json: bool) -> int:
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno == logging.WARNING)
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logger = logging.getLogger("saga_overlay")
    logger.addHandler(handler)
    try:
        with contextlib.closing(ProgressBar(os.isatty(2) and not as_json)) as bar:
            report = anyio.run(_supervise, command, bar)
    finally:
        logger.removeHandler(handler)
    return report.show(as_json)


async def _supervise(command: Callable[[Run], Awaitable[Report]], bar: ProgressBar) -> Report:
    run, received = Run(bar), []

    async def keep_showing() -> None:
        while True:
            await anyio.sleep(0.1)
            bar.refresh()

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with anyio.create_task_group() as group:

            async def listen() -> None:
                received.append(await anext(signals))
                group.cancel_scope.cancel()

            group.start_soon(listen)
            group.start_soon(keep_showing)
            try:
                run.report = await command(run)
            except so.SagaError as error:
                run.report = Report.of_error(error)
            group.cancel_scope.cancel()
    if run.report is not None:
        return run.report
    message = f"stopped by {received[0].name}; nothing is left half done by this command"
    return Report.failure("Interrupted", message, 128 + received[0])
