"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Any

import click


class _NewFile(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-":
            self.fail("this command cannot write to standard output; give a file's name", param, ctx)
        return super().convert(value, param, ctx)


PATH, NEW_FILE = (kind(path_type=Path, readable=False) for kind in (click.Path, _NewFile))

source = click.argument("source", metavar="SOURCE", help="A .kdx file, or the URL of one or of a server.")
kernel = click.argument("kernel", metavar="KERNEL", help="demo.saxpy.v1, or demo.saxpy for the latest.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
trust = click.option(
    "--trust",
    multiple=True,
    callback=lambda context, option, given: [*given] or None,
    type=PATH,
    metavar="FILE",
    help="Take only what this public key signed; repeatable.",
)
lock = click.option("--lock", type=PATH, metavar="FILE", help="Take only what this lock file pins.")
kernels = click.argument("kernels", nargs=-1, metavar="[KERNEL]...", help="By default, all of them.")
prefixes = click.option("--prefix", "prefixes", multiple=True, help="Targets that start with this; repeatable.")
arches = click.option(
    "--arch", "arches", multiple=True, help="Only what this device needs, such as sm_86 or x86-64; repeatable."
)
formats = click.option("--format", "formats", multiple=True, help="Only this format; repeatable.")
compress = click.option("--compress", is_flag=True, help="Store the payloads with zstd.")
