"""fsspec's SFTP filesystem, with what it leaves out: modes, links, timeouts and reconnecting."""

from __future__ import annotations

import contextlib
import socket
import stat
from collections.abc import Mapping
from typing import Any, BinaryIO, Final, cast

from paramiko.sftp import CMD_EXTENDED

from saga_overlay.backend import UNMET, Attributes, RequestError, ancestors, is_reserved
from saga_overlay_backends.fsspec._drivers.generic import EXACT, Generic, owners

_TIMEOUT: Final = 30.0
_PACKET: Final = 32_768
_TYPES: Final = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}


class SFTP(Generic):
    displaces = True

    def __init__(self, fs: Any, root: str) -> None:
        super().__init__(fs, root)
        #: The directories of the state, which are looked at once.
        self._real: set[str] = set()

    @staticmethod
    def configure(options: Mapping[str, Any]) -> dict[str, Any]:
        return {"timeout": 10.0, **options}

    def chmod(self, path: str, mode: int | None) -> None:
        if mode is not None:
            self._fs.ftp.chmod(path, mode)

    def link(self, source: str, key: str) -> bool:
        def link() -> None:
            self._fs.ftp._request(CMD_EXTENDED, "hardlink@openssh.com", self.path(source), path)

        with self.calling():
            self._refuse_links(source)
            try:
                self._with_parents(path := self.path(key), link)
            except OSError as error:
                if not (_is_refusal(error) or isinstance(error, FileNotFoundError)):
                    raise
                return False
        return True

    def is_writable(self, key: str) -> bool:
        with self.calling(), contextlib.suppress(FileNotFoundError):
            self._refuse_links(key)
            try:
                self._fs.ftp.open(self.path(key), "r+").close()
            except PermissionError:
                return False
        return True

    def set_metadata(self, path: str, attributes: Attributes) -> None:
        mode = attributes.mode
        if mode is not None and (wanted := owners(attributes)) is not None:
            user, group = self._chown(path, *wanted)
            own, of_group, of_others = mode >> 6 & 7, mode >> 3 & 7, mode & 7
            # The protocol does not tell who is in a group. An owner is taken to be in the file's.
            owner_loses = wanted[0] not in (user, 0) and own & ~of_group
            regrouped = group != wanted[1] and of_group != of_others
            if EXACT in attributes.metadata and (owner_loses or regrouped):
                raise RequestError(
                    400,
                    f"this user may not keep its owner and group ({wanted[0]}:{wanted[1]}), and "
                    "someone would lose access to it; log in as that owner",
                )
            if regrouped:
                mode = mode & ~0o077 | (of_group & of_others) * 0o011
            if group != wanted[1]:
                mode &= ~stat.S_ISGID
            if user != wanted[0]:
                mode &= ~stat.S_ISUID
        self.chmod(path, mode)

    def _chown(self, path: str, user: int, group: int) -> tuple[int, int]:
        """Change the owner and group, or else only the group, and return those that it has then."""
        now = self._fs.ftp.lstat(path)
        for wanted in ((user, group), (now.st_uid, group)):
            try:
                if wanted != (now.st_uid, now.st_gid):
                    self._fs.ftp.chown(path, *wanted)
                return wanted
            except OSError as error:
                if not _is_refusal(error):
                    raise
        return now.st_uid, now.st_gid

    def _connect(self) -> None:
        if self._fs.ftp.get_channel().closed:
            self._fs.client.close()
            self._fs._connect()
        channel = self._fs.ftp.get_channel()
        if channel.gettimeout() is None:
            channel.settimeout(_TIMEOUT)
            with contextlib.suppress(AttributeError, OSError):  # It may be a tunnel.
                channel.get_transport().sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _link_above(self, key: str) -> str | None:
        """The protocol has no way to open a file without following its parents."""
        for parent in reversed([*ancestors(key)][:-1]):
            if (path := self.path(parent)) not in self._real:
                try:
                    mode = self._fs.ftp.lstat(path).st_mode
                except FileNotFoundError:
                    return None
                if not stat.S_ISDIR(mode):
                    return parent if stat.S_ISLNK(mode) else None
                if parent.count("/") < 2 and is_reserved(parent.partition("/")[0]):
                    self._real.add(path)
        return None

    def _rename(self, old: str, new: str, *, exclusive: bool) -> None:
        if not exclusive:
            self._fs.ftp.posix_rename(old, new)
            return
        try:
            self._fs.ftp.rename(old, new)  # By the protocol, this one fails if the name is taken.
        except OSError as error:
            with contextlib.suppress(FileNotFoundError):
                if _is_refusal(error) and self._fs.ftp.lstat(new):
                    raise RequestError(UNMET, "it exists") from None
            raise

    def _info(self, path: str) -> Mapping[str, Any]:
        # A link on the way to the root is followed, and no other.
        look = self._fs.ftp.stat if path == self.root else self._fs.ftp.lstat
        return _describe(path, look(path))

    def _ls(self, path: str) -> list[Mapping[str, Any]]:
        listing = self._fs.ftp.listdir_attr(path)
        return [_describe(f"{path}/{entry.filename}", entry) for entry in listing]

    def _write(self, path: str, data: bytes) -> None:
        with contextlib.closing(self._open(path)) as file:
            file.write(data)

    def _open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, _Pipelined(self._fs.ftp.open(path, "wb", bufsize=0)))

    def _remove(self, path: str) -> None:
        self._fs.ftp.remove(path)


class _Pipelined:
    """paramiko reports the failure of pipelined writes only at one that is not."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.close = file.close

    def write(self, data: bytes) -> None:
        for pipelined, piece in [(True, data[:-_PACKET]), (False, data[-_PACKET:])]:
            self._file.set_pipelined(pipelined)
            self._file.write(piece)


def _is_refusal(error: OSError) -> bool:
    """paramiko gives one as either of these. A timeout is another subclass."""
    return type(error) in (OSError, PermissionError)


def _describe(name: str, entry: Any) -> dict[str, Any]:
    return {
        "name": name,
        "type": _TYPES.get(stat.S_IFMT(entry.st_mode), "other"),
        "size": entry.st_size,
        "mode": entry.st_mode,
        "uid": entry.st_uid,
        "gid": entry.st_gid,
        "mtime": entry.st_mtime,
    }
