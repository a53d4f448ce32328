"""Gathers the commands, and turns their errors into a line and an exit status."""

import os
import sys

import click

import kerndex
from kerndex import display
from kerndex.cli import building, conformance, launching, reading, sharing

_COMMANDS = (building, conformance, launching, reading, sharing)


@click.group(
    commands=[each for module in _COMMANDS for each in vars(module).values() if isinstance(each, click.Command)],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120},
)
@click.version_option(package_name="kerndex", message="kerndex %(version)s")
def app() -> None:
    """Keep prebuilt compute kernels in one indexed file, serve them, and launch them by name."""


def main() -> None:
    status: object = 1
    try:
        app(prog_name="kerndex")
    except kerndex.Error as error:
        print(display.printable(f"error ({error.code}): {error}"), file=sys.stderr)
    except OSError as error:
        about = f": {error.filename}" if error.filename else ""
        print(display.printable(f"error: {error.strerror or error}{about}"), file=sys.stderr)
    except SystemExit as ending:
        status = ending.code
    if "ray" in sys.modules:  # If its head is gone, its own way out waits for a minute, or crashes.
        sys.stderr.flush()
        os._exit(bool(status))
    raise SystemExit(status)
