"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A .kdx file, or the URL of one or of a server.")]
Name = Annotated[str, typer.Argument(metavar="KERNEL", help="demo.saxpy.v1, or demo.saxpy for the latest.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Trusted = Annotated[
    list[Path] | None,
    typer.Option("--trust", metavar="FILE", help="Take only what this public key signed; repeatable."),
]
Lock = Annotated[Path | None, typer.Option("--lock", metavar="FILE", help="Take only what this lock file pins.")]
Names = Annotated[list[str] | None, typer.Argument(metavar="[KERNEL]...", help="By default, all of them.")]
Prefixes = Annotated[list[str] | None, typer.Option("--prefix", help="Targets that start with this; repeatable.")]
Arches = Annotated[
    list[str] | None, typer.Option("--arch", help="Only what this device needs, such as sm_86 or x86-64; repeatable.")
]
