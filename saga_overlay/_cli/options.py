"""The options that several commands share."""

from typing import Annotated

import typer

Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="The root of the store: a path or a URL.")
]
Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="TARGET...", help="Paths or URLs. Several change together, or not at all."
    ),
]
StorageOption = Annotated[
    list[str] | None,
    typer.Option("--storage-option", metavar="KEY=VALUE", help="Passed to the storage."),
]
Lease = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", help="On an object store, how long a silence means that it has died."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, on errors too.")]
NoHistory = Annotated[
    bool, typer.Option("--no-history", help="Keep no old versions, so it cannot be undone.")
]
