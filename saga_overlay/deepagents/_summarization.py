"""deepagents' summarization, with an append in place of its read, join and rewrite."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Final, TypeAlias

from deepagents._models import resolve_model
from deepagents.backends.protocol import (
    BackendProtocol,
)
from deepagents.middleware import summarization as stock
from langchain.agents.middleware.types import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage

from saga_overlay._model.errors import InvalidInputError, UnsupportedError
from saga_overlay.deepagents import _alarms, _routes
from saga_overlay.deepagents._append import Append
from saga_overlay.deepagents._graph import current_task, settings
from saga_overlay.deepagents._handle import StoreHandle
from saga_overlay.deepagents._keys import key_of
from saga_overlay.deepagents._loop import acall, call
from saga_overlay.deepagents._sections import ANOTHER_WAY, section_by

_Response: TypeAlias = ModelResponse[Any] | ExtendedModelResponse[Any]

#: They are private. If they were renamed, the archive would be rewritten again without a word.
_HOOKS: Final = ("_offload_to_backend", "_aoffload_to_backend", "_get_session_id")


class SummarizationMiddleware(stock.SummarizationMiddleware):
    """Takes the place of the built-in one, and appends each section to the same archive.

    ``options`` are the built-in one's, and default to what ``create_deep_agent`` gives it. If a
    section cannot be archived the error is raised, and the conversation is left as it was.
    """

    def __init__(
        self, model: str | BaseChatModel, backend: BackendProtocol, **options: Any
    ) -> None:
        if not all(hasattr(stock.SummarizationMiddleware, hook) for hook in _HOOKS):
            raise UnsupportedError(ANOTHER_WAY)
        model = resolve_model(model)
        options = {**stock.compute_summarization_defaults(model), **options}
        options.setdefault("trim_tokens_to_summarize", None)
        super().__init__(model, backend=backend, **options)
        _archive(backend, self._get_history_path("session"))
        _routes.mark_artifacts(backend)

    @property
    def name(self) -> str:
        """It is by this name that it replaces the built-in one, and so do its subclasses."""
        return "SummarizationMiddleware"

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> _Response:
        with _alarms.listening():
            return super().wrap_model_call(request, handler)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> _Response:
        with _alarms.listening():
            return await super().awrap_model_call(request, handler)

    def _offload_to_backend(
        self, backend: BackendProtocol, messages: list[AnyMessage], session_id: str
    ) -> str:
        append = self._append(backend, messages, session_id)
        call(append.run, append)
        return self._get_history_path(session_id)

    async def _aoffload_to_backend(
        self, backend: BackendProtocol, messages: list[AnyMessage], session_id: str
    ) -> str:
        append = self._append(backend, messages, session_id)
        await acall(append.run, append)
        return self._get_history_path(session_id)

    def _append(
        self, backend: BackendProtocol, messages: list[AnyMessage], session_id: str
    ) -> Append:
        handle, path = _archive(backend, self._get_history_path(session_id))
        new = self._filter_summary_messages(messages)
        marks = [key_of("message", message.id, message.content)[-16:] for message in new]
        is_known = all(message.id for message in new)
        return Append(
            handle,
            path,
            lambda skip: section_by(self, new[skip:]).encode(),
            marks if is_known else [],
        )

    def _get_session_id(self, state: Mapping[str, Any]) -> str:
        """The thread learns it only once the model has answered, so a retry must get the same."""
        first = next(iter(state.get("messages", ())), None)
        if state.get(stock.SUMMARIZATION_SESSION_ID_KEY) or not (
            first and first.id and current_task()
        ):
            return super()._get_session_id(state)
        key = key_of("session", settings().get("thread_id"), first.id, first.content)
        return f"session_{key[-32:]}"


def _archive(backend: BackendProtocol, path: str) -> tuple[StoreHandle, str]:
    if (found := _routes.route(backend, path)) is None:
        raise InvalidInputError(
            f"{path.rpartition('/')[0]!r} must be in a SagaBackend, to be appended to; "
            "pass one, or a CompositeBackend that routes this directory to one"
        )
    return found
