"""A source that is a mapping from paths to bytes."""

from collections.abc import Mapping
from typing import Any, final

from saga_overlay._model.errors import InvalidInputError
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.tree import Names, Origin, Reader, changed
from saga_overlay.backend import Kind


@final
class Mapped(Reader):
    """Takes each value when it is needed, since a mapping may fetch them lazily."""

    def __init__(self, files: Mapping[Any, Any], excludes: Excludes) -> None:
        self.origin = Origin("<mapping>")
        self._files = files
        self._keys: dict[str, str] = {}
        names = Names(self.origin.name, excludes)
        for key in list(files):
            if not isinstance(key, str):
                raise InvalidInputError(f"a source's keys must be str, not {type(key).__name__}")
            if key.endswith("/"):
                raise names.refuse(key, "names a directory")
            if path := names.add(key, Kind.FILE):
                self._keys[path] = key
        self.tree = names.tree()

    def read(self, path: str) -> tuple[int, None, bytes]:
        try:
            value = self._files[self._keys[path]]
        except KeyError:
            raise changed(path) from None
        if not isinstance(value, bytes | bytearray | memoryview):
            raise InvalidInputError(
                f"the content of {path!r} must be bytes, not {type(value).__name__}; encode it"
            )
        data = bytes(value)
        return len(data), None, data
