"""The `void**` that `cuLaunchKernel` and the "params" ABI take, with the values it points at."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from kerndex.formats.params import Block

as_pointer: Callable[[int], Any] = ctypes.c_void_p.from_param
"""An address, converted once into what ctypes would make of it at every call."""


def make_frame(block: Block) -> tuple[Callable[..., None], int]:
    """A function that stores the leaves, and the address to pass. The function keeps the memory alive.

    A frame serves one launch at a time, so threads must not share one.
    """
    words = -(-block.size // 8)
    memory = (ctypes.c_uint64 * (words + len(block.offsets) + 1))()
    address = ctypes.addressof(memory)
    memory[words:-1] = [address + offset for offset in block.offsets]
    return partial(struct.Struct(block.format).pack_into, memory, 0), address + 8 * words
