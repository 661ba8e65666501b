"""The options that several commands share."""

from typing import Annotated

import typer

Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET", help="The store: a directory, or a URL such as s3://bucket/x."
    ),
]
Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="TARGET...", help="The stores: directories or URLs. Several change together."
    ),
]
StorageOption = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="Give a URL's storage this option, such as profile=ci. Repeatable.",
    ),
]
Lease = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", help="In a bucket, count this command as dead after so long a silence."
    ),
]
Label = Annotated[str | None, typer.Option(metavar="TEXT", help="Name the commit in the history.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, on errors too.")]
NoHistory = Annotated[
    bool, typer.Option("--no-history", help="Keep no old versions. The commit cannot be undone.")
]
