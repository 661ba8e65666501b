"""Publishes a draft's blob by a copy on the server, so that its content stays there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from saga_overlay.backend import Attributes, Entry, Stat, is_blob
from saga_overlay_backends.fsspec._content import Content, Stored
from saga_overlay_backends.fsspec._memo import was_written_as
from saga_overlay_backends.fsspec._reads import Reader
from saga_overlay_backends.fsspec._remote import SMALL, Remote

#: The headers that say nothing of how the content is stored, and so may be given to a blob.
DESCRIPTIVE: Final = ("content-type", "content-language", "content-disposition", "cache-control")
_NO_TYPE: Final = ("content-type", "application/octet-stream")


def borrow(remote: Remote, reader: Reader, wanted: Mapping[str, Entry]) -> dict[str, Stored]:
    """Those of these blobs that are worth copying, and are known to be as they were written."""
    if not remote.features.joins:
        return {}
    notes = {key: note for key in wanted if (note := reader.entries.blobs.pop(key, None))}
    # To copy a small one saves a request only if it takes no look of its own.
    keys = [k for k in wanted if wanted[k].size > SMALL or (remote.features.copies and k in notes)]
    listed = reader.survey([key for key in keys if key in notes])

    def look(key: str) -> Stat | None:
        if (stat := listed.get(key)) and (note := notes[key]).version == stat.version:
            return note if note.size == stat.size else None
        if wanted[key].size <= SMALL:
            return None
        stat = remote.head(key)
        return remote.describe(key, stat) if remote.features.copies else stat

    return {
        key: Stored(remote, key, stat)
        for key, stat in zip(keys, remote.each(look, keys), strict=True)
        if stat and stat.version and was_written_as(stat, wanted[key])
    }


def source_of_copy(remote: Remote, content: Content, attributes: Attributes) -> Stored | None:
    """The blob, if one request can copy it and give the copy exactly these attributes."""
    blob = content[0] if len(content) == 1 else None
    if not (remote.features.copies and isinstance(blob, Stored) and is_blob(blob.key)):
        return None
    has = blob.stat.attributes
    if has is None or has.tags != attributes.tags or len(blob) > remote.driver.copyable:
        return None
    is_alike = (
        has.headers.items() - {_NO_TYPE} == attributes.headers.items() - {_NO_TYPE}
        and has.metadata.keys() <= attributes.metadata.keys()
    )
    return blob if is_alike or not remote.features.copies_inherit else None
