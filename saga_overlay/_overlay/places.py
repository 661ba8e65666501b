"""Gives directories and URLs one comparable form, to tell whether one lies in another."""

import re
from pathlib import PurePath, PurePosixPath
from typing import Final

from saga_overlay.backend import Readable

_ALIASES: Final = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "ssh": "sftp"}
#: All but the last link of a chain. A ``::`` that no URL follows is part of a name.
_CHAIN: Final = re.compile(r"\A.*::(?=[\w+.-]+://)", re.DOTALL)


def place_of(backend: Readable) -> PurePath:
    """That of a URL is a relative path, so it never lies in a local directory."""
    if (root := backend.local_root) is not None:
        return root
    scheme, _, rest = _CHAIN.sub("", backend.location).partition("://")
    scheme = _ALIASES.get(scheme.lower(), scheme.lower())
    host, _, path = rest.partition("/")
    # Azure has the container where others have the user. Ports may be storage options.
    host = host.partition("@")[0] if scheme == "az" else host.rpartition("@")[2].partition(":")[0]
    return PurePosixPath(f"{scheme}:/{host}/{path}")
