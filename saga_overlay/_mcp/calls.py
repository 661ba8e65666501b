"""Runs a tool for the SDK: gives its text or its refusal the protocol's form, and can stop it."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Final

import anyio
from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel

from saga_overlay._agents.operations import RefusalError
from saga_overlay._mcp import output
from saga_overlay._model.errors import SagaError

#: What the model is told of. The SDK logs any other exception, and hides its text.
FAILURES: Final = (SagaError, RefusalError, OSError, UnicodeError)

Tool = Callable[..., Awaitable[str | CallToolResult]]


class Text(BaseModel):
    content: str


class Calls:
    def __init__(self) -> None:
        self._running: set[anyio.CancelScope] = set()
        self._is_stopped = False

    def wrap(self, tool: Tool) -> Tool:
        @functools.wraps(tool)
        async def call(**arguments: Any) -> CallToolResult:
            result = await self._run(tool, arguments)
            if isinstance(result, CallToolResult):
                return result
            text = _encodable(result)
            return CallToolResult(
                content=[TextContent(text=text)], structured_content={"content": text}
            )

        if (signature := inspect.signature(tool)).return_annotation is str:
            returns = Annotated[CallToolResult, Text]
            vars(call)["__signature__"] = signature.replace(return_annotation=returns)
            call.__annotations__ = {**tool.__annotations__, "return": returns}
        return call

    async def stop(self) -> None:
        """Returns once each call has committed or rolled back. No other begins."""
        self._is_stopped = True
        for scope in self._running:
            scope.cancel()
        while self._running:
            await anyio.sleep(0.01)

    async def _run(self, tool: Tool, arguments: dict[str, Any]) -> str | CallToolResult:
        why = "the server is shutting down"
        with anyio.CancelScope() as scope:
            self._running.add(scope)
            try:
                if not self._is_stopped:
                    return await tool(**arguments)
            except FAILURES as error:
                why = output.explain(error)
            finally:
                self._running.discard(scope)
        # A command's output is cut already, and its last words must stay.
        if len(why) > 2 * output.CHARS:
            why = output.bounded(why, "the message is too long")
        return CallToolResult(content=[TextContent(text=_encodable(why))], is_error=True)


def _encodable(text: str) -> str:
    """A name or a line that is not UTF-8 would otherwise end the connection."""
    return text if text.isascii() else text.encode(errors="replace").decode()
