"""Sizes as people type them."""

from kerndex.formats.errors import ArgumentMismatch


def parse_size(name: str, text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise ArgumentMismatch(f"{name} is {text!r:.40}, but must be a size such as 2GiB") from None


CONFORM_SIZE = 256 << 20
"""The most bytes of buffers in one of the gate's launches, by default."""
