"""Makes each tool call all or nothing."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeAlias, final

from deepagents.backends import BackendProtocol
from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain.agents.middleware.types import ModelRequest, ModelResponse
from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langgraph.types import Command

from saga_overlay._model.errors import (
    InvalidInputError,
    SagaError,
    TransactionClosedError,
    needs_recovery,
    redact,
)
from saga_overlay._runtime.monitor import logger
from saga_overlay.deepagents import _routes
from saga_overlay.deepagents._block import Block, block
from saga_overlay.deepagents._checkpoints import ainquire, inquire, resumed_graphs
from saga_overlay.deepagents._failures import without_internals
from saga_overlay.deepagents._keys import DoneBeforeError
from saga_overlay.deepagents._loop import acall, call
from saga_overlay.deepagents._replies import Replies
from saga_overlay.deepagents._sightings import messages_in
from saga_overlay.deepagents._tasks import await_checkpoint, wait_for_checkpoint

_Result: TypeAlias = ToolMessage | Command[Any]
_Kinds: TypeAlias = type[Exception] | tuple[type[Exception], ...]

_ROLLED_BACK: Final = "This call failed, so its file changes were rolled back."
_PARTLY: Final = "This call failed. Only the file changes that it made before it paused were kept."
_CUT_SHORT: Final = (
    "Error: this call was cut short, and its file changes may have been rolled back. "
    "Check the files, and make a new call for what is missing."
)


@final
class TransactionMiddleware(AgentMiddleware[Any, Any]):
    """A tool call that fails leaves none of its file changes, and the model is told so.

    ``backend`` is a ``SagaBackend``, or a ``CompositeBackend`` with some in it. An exception of a
    kind in ``catch`` becomes an error message for the model; any other ends the run.
    """

    def __init__(self, backend: BackendProtocol, *, catch: _Kinds = Exception) -> None:
        self._handles = set(_routes.handles(backend))
        if not self._handles:
            raise InvalidInputError(
                "TransactionMiddleware needs a SagaBackend, or a CompositeBackend that routes to "
                f"one, not this {type(backend).__name__}"
            )
        self._catch = catch if isinstance(catch, tuple) else (catch,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in self._catch):
            raise InvalidInputError("catch must be a subclass of Exception, or a tuple of them")
        _routes.mark_artifacts(backend)
        _routes.tell_apart(backend)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        call(self._meet_thread)
        return handler(request)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        await acall(self._meet_thread)
        return await handler(request)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Result]
    ) -> _Result:
        replies = Replies(request, self._handles)
        if replies.may_be_repeated:
            wait_for_checkpoint()
        if (earlier := call(replies.recall)) is not None:
            return earlier
        if not all(resumed := inquire(resumed_graphs())):
            return _error(request, _CUT_SHORT)
        with block({handle: handle.terms() for handle in self._handles}) as changes:
            try:
                outcome: _Result | GraphBubbleUp = handler(request)
            except GraphBubbleUp as signal:
                outcome = signal
            except self._catch as error:
                return _report(request, error, _fate(changes, resumed))
            if not _failed(request, outcome, _fate(changes, resumed)):
                if changes.has_changes:
                    wait_for_checkpoint()
                try:
                    changes.keep(_signal(outcome), replies.keeper(outcome))
                except DoneBeforeError as done:
                    return replies.decode(done.result)
                except SagaError as error:
                    return _report(request, error, _fate(changes, resumed))
            return _deliver(outcome)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Result]]
    ) -> _Result:
        replies = Replies(request, self._handles)
        if replies.may_be_repeated:
            await await_checkpoint()
        if (earlier := await acall(replies.recall)) is not None:
            return earlier
        if not all(resumed := await ainquire(resumed_graphs())):
            return _error(request, _CUT_SHORT)
        with block({handle: handle.terms() for handle in self._handles}) as changes:
            try:
                outcome: _Result | GraphBubbleUp = await handler(request)
            except GraphBubbleUp as signal:
                outcome = signal
            except self._catch as error:
                return _report(request, error, _fate(changes, resumed))
            if not _failed(request, outcome, _fate(changes, resumed)):
                if changes.has_changes:
                    await await_checkpoint()
                try:
                    await changes.akeep(_signal(outcome), replies.keeper(outcome))
                except DoneBeforeError as done:
                    return replies.decode(done.result)
                except SagaError as error:
                    return _report(request, error, _fate(changes, resumed))
            return _deliver(outcome)

    async def _meet_thread(self) -> None:
        """So that a thread which cannot be resumed costs no call of the model."""
        for handle in self._handles:
            await handle.target()


def _signal(outcome: _Result | GraphBubbleUp) -> GraphBubbleUp | None:
    return outcome if isinstance(outcome, GraphBubbleUp) else None


def _deliver(outcome: _Result | GraphBubbleUp) -> _Result:
    if isinstance(outcome, GraphBubbleUp):
        raise outcome
    return outcome


def _fate(changes: Block, resumed: list[bool]) -> str | None:
    """What the model is told of the changes of a call that failed."""
    if resumed:
        return _PARTLY
    return _ROLLED_BACK if changes.has_changes else None


def _report(request: ToolCallRequest, error: Exception, fate: str | None) -> ToolMessage:
    """Tell the model, unless it is something that only the application can see to."""
    for_the_application = isinstance(error, TransactionClosedError)
    if for_the_application or needs_recovery(error) or is_invalid_resume(error):
        raise error
    name = request.tool_call["name"]
    logger.warning("the tool %s failed, and the model is told so", name, exc_info=error)
    text = f"Error: {type(error).__name__}: {redact(without_internals(error))}"
    return _error(request, f"{text}\n\n{fate}" if fate else text)


def _error(request: ToolCallRequest, text: str) -> ToolMessage:
    return ToolMessage(
        text,
        name=request.tool_call["name"],
        tool_call_id=request.tool_call["id"],
        status="error",
    )


def _failed(request: ToolCallRequest, outcome: object, fate: str | None) -> bool:
    """Whether the tool answered with an error. If so, the answer gets a word on its changes."""
    for message in messages_in(outcome, ToolMessage):
        if message.tool_call_id == request.tool_call["id"] and message.status == "error":
            if fate and isinstance(message.content, str):
                message.content = f"{message.content}\n\n{fate}"
            elif fate:
                message.content = [*message.content, {"type": "text", "text": fate}]
            return True
    return False
