"""What the protocol asks of a remote storage. Keys are relative to the root, and never globs."""

from __future__ import annotations

import abc
import copy
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Final, Self, TypeAlias, TypeVar

from saga_overlay.backend import Attributes, Kind, RequestError, Stat, Upload

_T = TypeVar("_T")


Skip: TypeAlias = Callable[[str, Kind], bool]


PLAIN: Final = Attributes()


def unless_missing(request: Callable[[], _T]) -> _T | None:
    try:
        return request()
    except RequestError as error:
        if error.status == 404:
            return None
        raise


#: The status for a bucket that does not exist.
NO_BUCKET: Final = 410
#: For a request that the client would not even make.
BAD_INPUT: Final = 0
#: In a client's memory: its credentials were refused, so a new one is to be made.
REFUSED: Final = "refused"


def memory_of(fs: Any) -> dict[str, Any]:
    """For what is worth remembering as long as a client lives."""
    memory: dict[str, Any] = vars(fs).setdefault("_saga_memory", {})
    return memory


class WholeUpload(Upload):
    """For storage that takes an object only in one piece."""

    def __init__(self, put: Callable[[bytes, str | None], str]) -> None:
        self._put = put
        self._parts: dict[int, bytes] = {}

    def add(self, index: int, data: bytes) -> None:
        self._parts[index] = data

    def complete(self, expect: str | None) -> str:
        return self._put(b"".join(data for _, data in sorted(self._parts.items())), expect)


class Driver(abc.ABC):
    """``scratch`` is a key prefix for temporary objects, which the caller sweeps."""

    #: Requests to have in flight, and how many of those may be parts of one upload.
    width = 32
    upload_width = 4
    #: Whether an equal version proves equal content. If so, conditions are worth probing for.
    versioned = True
    #: Whether directories exist by themselves, so that they must be made and removed.
    directories = False
    #: Whether a write may make its parents by itself, and a delete leave them.
    makes_parents = False
    #: Whether it can keep what a write displaces, by :meth:`link` and :meth:`move`.
    displaces = False
    #: If a version can recur: the seconds within which two writes may also get the same time.
    tick = 0.0
    #: What :meth:`explore` found.
    traits: Collection[str] = ()
    atomic = True
    #: Whether a backslash in a key stays one.
    backslashes = True
    #: The most that one request moves, and the largest object that is written in one.
    part = 8 << 20
    whole = 8 << 20
    #: The least size that :meth:`Upload.borrow` takes, and the most that :meth:`delete_all` does.
    joinable = 1
    deletable = 1
    #: The largest object for :meth:`publish_copy`, or 0 if the dialect has no such request.
    copyable = 0

    def __init__(self, fs: Any, root: str) -> None:
        self._fs = fs
        self.root = root
        self.memory = memory_of(fs)

    @staticmethod
    def configure(options: Mapping[str, Any]) -> dict[str, Any]:
        """The options to make the filesystem with."""
        return dict(options)

    @property
    @abc.abstractmethod
    def server(self) -> str:
        """Tells this server and bucket from others, to which a probe's result does not apply."""

    @property
    def depth(self) -> int:
        """How many directories above the root could be stores. Those of a web server are not."""
        return 0 if "://" in self.root else self.root.rstrip("/").count("/")

    def at(self, path: str) -> Self:
        """The same storage from another root, which is below this one or at ``..``."""
        other = copy.copy(self)
        above = path.startswith("../") or path == ".."
        other.root = (posixpath.normpath if above else str)(posixpath.join(self.root, path))
        return other

    @property
    def lists_hollows(self) -> bool:
        """Whether a listing of one level shows directories that no other listing does."""
        return False

    def explore(self, key: str) -> Sequence[str]:
        """For the probe: what else to know of this server. The key is there to be written."""
        return ()

    def check_trade(self, key: str) -> None:  # noqa: B027
        """Refuse if it is not safe here that a file and a directory trade this name."""

    @abc.abstractmethod
    def head(self, key: str) -> Stat | None: ...

    def describe(self, key: str, stat: Stat) -> Stat | None:
        """The object with all of its attributes, given a look that was not ``complete``."""
        return stat

    @abc.abstractmethod
    def get(self, key: str, start: int, end: int) -> tuple[Stat, bytes] | None:
        """A range, cut off at the object's end, and the version that it is from.

        One that starts at or past the end may fail with 416.
        """

    @abc.abstractmethod
    def page(
        self, prefix: str, most: int, token: str | None, skip: Skip | None
    ) -> tuple[dict[str, Stat], str | None]:
        """Keys that start with some text, at any depth, and the token for the next page.

        A directory is listed if it exists by itself. What ``skip`` picks need not be entered,
        and is then listed as a directory.
        """

    @abc.abstractmethod
    def put(
        self, key: str, data: bytes, attributes: Attributes, expect: str | None, scratch: str
    ) -> str:
        """Write an object, and return its version."""

    @abc.abstractmethod
    def start(self, key: str, attributes: Attributes, scratch: str) -> Upload: ...

    def abandon(self, key: str, token: str) -> None:  # noqa: B027
        """Drop an upload's parts. It may be over already."""

    @abc.abstractmethod
    def copy(self, source: str, stat: Stat, key: str, attributes: Attributes) -> str | None:
        """Copy on the server, to a private key: it need not be atomic.

        Returns the copy's version, "" if the reply does not tell it, or ``None`` if it cannot copy.
        """

    def publish_copy(
        self, source: str, stat: Stat, key: str, attributes: Attributes, expect: str | None
    ) -> str:
        """As :meth:`put`, with the content of one version of an object of up to ``copyable``."""
        raise NotImplementedError

    @abc.abstractmethod
    def delete(self, key: str, expect: str | None) -> None:
        """Deleting what is not there is no error."""

    def link(self, source: str, key: str) -> bool:
        """Give a file a second name. False if it cannot."""
        return False

    def move(self, source: str, key: str, expect: str | None) -> None:
        raise NotImplementedError

    def delete_all(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.delete(key, None)

    def make_directory(self, key: str, mode: int | None) -> None:
        self.put(f"{key}/", b"", PLAIN, None, "")

    def remove_directory(self, key: str) -> None:
        """Remove the directory itself, and never what is in it."""
        self.delete(f"{key}/", None)

    def make_root(self) -> None:  # noqa: B027
        """Create the root and its state directory, where that takes anything."""


class BucketDriver(Driver):
    """Its root is the name of a bucket and a prefix."""

    @property
    def bucket(self) -> str:
        return self.root.partition("/")[0]

    @property
    def prefix(self) -> str:
        prefix = self.root.partition("/")[2]
        return prefix and f"{prefix}/"

    def listed(self, name: str, size: int, version: str) -> tuple[str, Stat]:
        """An entry of a listing. By custom, an empty object named ``a/`` is a directory."""
        key = name.removeprefix(self.prefix)
        if key.endswith("/") and not size:
            return key[:-1], Stat(kind=Kind.DIRECTORY, version=version or "marker")
        return key, Stat(size=size, version=version)

    def unentered(self, names: Iterable[str]) -> dict[str, Stat]:
        """The directories that a listing of one level names by a prefix."""
        return {name.removeprefix(self.prefix)[:-1]: Stat(kind=Kind.DIRECTORY) for name in names}
