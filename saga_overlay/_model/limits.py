"""Bounds on input. They hold for a journal that is read back as they do for a caller."""

from typing import Final

NAME_BYTES: Final = 255
PATH_BYTES: Final = 4096
PATH_DEPTH: Final = 128
FILES: Final = 500_000
JOURNAL_BYTES: Final = 512 << 20
STEP_JSON_BYTES: Final = 1 << 20
LABEL_CHARS: Final = 1024
LEASE_SECONDS: Final = 86_400
