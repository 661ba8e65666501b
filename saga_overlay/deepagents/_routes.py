"""Finds the ``SagaBackend``s in a ``CompositeBackend``."""

from collections import Counter
from collections.abc import Iterator

from deepagents.backends import BackendProtocol, CompositeBackend

from saga_overlay._agents.paths import resolve
from saga_overlay.deepagents._backend import SagaBackend
from saga_overlay.deepagents._handle import ARTIFACTS, StoreHandle


def handles(backend: BackendProtocol) -> Iterator[StoreHandle]:
    if isinstance(backend, SagaBackend):
        yield backend._handle
    elif isinstance(backend, CompositeBackend):
        for inner in [backend.default, *backend.routes.values()]:
            yield from handles(inner)


def route(backend: BackendProtocol, path: str) -> tuple[StoreHandle, str] | None:
    """The handle that has an agent's path, and the path in its store."""
    while isinstance(backend, CompositeBackend):
        backend, path = backend._get_backend_and_key(path)
    return (backend._handle, resolve(path)) if isinstance(backend, SagaBackend) else None


def tell_apart(backend: BackendProtocol) -> None:
    """Two URLs can be alike and lead to different servers."""
    counts = Counter[str]()
    for handle in dict.fromkeys(handles(backend)):
        if "://" in handle.location:
            handle.namesakes = max(handle.namesakes, counts[handle.location])
            counts[handle.location] += 1


def mark_artifacts(backend: BackendProtocol) -> None:
    """A routed backend gets its paths without the route, so it cannot tell which these are."""
    if isinstance(backend, CompositeBackend):
        for name, names in ARTIFACTS.items():
            if found := route(backend, f"{backend.artifacts_root.rstrip('/')}/{name}/"):
                found[0].add_artifacts(found[1], names)
