"""fsspec's SFTP filesystem, with what it leaves out: modes, links, timeouts and reconnecting."""

from __future__ import annotations

import contextlib
import socket
import stat
from collections.abc import Mapping
from typing import Any, BinaryIO, Final, cast

from saga_overlay_backends.fsspec._adapters.generic import Generic

_TIMEOUT: Final = 30.0
_PACKET: Final = 32_768
_TYPES: Final = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}


class SFTP(Generic):
    @staticmethod
    def configure(options: Mapping[str, Any]) -> dict[str, Any]:
        return {"timeout": 10.0, **options}

    def chmod(self, path: str, mode: int | None) -> None:
        if mode is not None:
            self._fs.ftp.chmod(path, mode)

    def _connect(self) -> None:
        if self._fs.ftp.get_channel().closed:
            self._fs.client.close()
            self._fs._connect()
        channel = self._fs.ftp.get_channel()
        if channel.gettimeout() is None:
            channel.settimeout(_TIMEOUT)
            with contextlib.suppress(AttributeError, OSError):  # It may be a tunnel.
                channel.get_transport().sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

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


def _describe(name: str, entry: Any) -> dict[str, Any]:
    return {
        "name": name,
        "type": _TYPES.get(stat.S_IFMT(entry.st_mode), "other"),
        "size": entry.st_size,
        "mode": entry.st_mode,
        "mtime": entry.st_mtime,
    }
