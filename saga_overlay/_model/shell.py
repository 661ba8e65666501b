"""Commands for a person to paste into a POSIX shell."""

import os
import shlex
from collections.abc import Sequence


def command_line(verb: str, stores: Sequence[str], *options: str) -> str:
    """One line of printable text. A journal may have named a store, so none may be an option."""
    operands = [f"./{store}" if store.startswith("-") else store for store in stores]
    return " ".join(map(quote, ["saga-overlay", *verb.split(), *operands, *options]))


def quote(word: str) -> str:
    """What a terminal cannot show cannot be copied from it, so printf makes it again."""
    if word.isprintable():
        return shlex.quote(word)
    text = "".join(
        char
        if char.isalnum() or char in "/._-:"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(char))
        # The shell drops a line end that comes last, so a folder gets a slash after it.
        for char in word + "/" * word.endswith("\n")
    )
    return f"\"$(printf '{text}')\""
