"""Bounds on input. They hold for a journal that is read back as they do for a caller."""

from typing import Final

NAME_BYTES: Final = 255
PATH_BYTES: Final = 4096
PATH_DEPTH: Final = 128
#: A link's target, and how many links one path may pass through. Both are those of Linux.
LINK_BYTES: Final = 4095
LINK_HOPS: Final = 40
FILES: Final = 500_000
JOURNAL_BYTES: Final = 512 << 20
STEP_JSON_BYTES: Final = 1 << 20
#: A label, a draft's name, or a key.
LABEL_CHARS: Final = 1024
LEASE_SECONDS: Final = 86_400
TTL_SECONDS: Final = 3650 * 86_400
#: What ``stage_file`` or ``stage_dir`` copies to the temporary directory.
COPY_BYTES: Final = 4 << 30
#: What a zip or tar source may unpack to, counted as it is unpacked.
ARCHIVE_BYTES: Final = 4 << 30
ARCHIVE_ENTRIES: Final = 2 * FILES
PLAN_BYTES: Final = 512 << 20
#: The content that one diff may hold. A larger file than the next goes into it as binary.
DIFF_BYTES: Final = 256 << 20
DIFF_TEXT_BYTES: Final = 16 << 20
#: A patch, and a file that an edit or a patch changes in memory.
PATCH_BYTES: Final = 512 << 20
EDIT_BYTES: Final = 256 << 20
#: On a terminal, a diff summarises a larger file, and every file once it has this many lines.
DIFF_FILE_BYTES: Final = 256 << 10
DIFF_LINES: Final = 200_000
