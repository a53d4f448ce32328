"""Launches `webassembly_module` kernels. An entry takes a buffer as an address in its module's exported memory."""

import threading
from typing import Any

import numpy as np
import wasmtime

import kerndex

PAGE = 1 << 16


class Wasm:
    device = kerndex.Device("Wasmtime", "wasm32", ("webassembly_module",))

    def __init__(self, index: int) -> None:
        if index:
            raise kerndex.Unavailable("there is only one device")
        self._engine = wasmtime.Engine()

    def load(self, payload: memoryview, format: str) -> wasmtime.Module:
        return wasmtime.Module(self._engine, bytes(payload))

    def launch(self, module: wasmtime.Module, call: kerndex.Launch) -> list[np.ndarray]:
        arrays = [each for each in call.params if isinstance(each, np.ndarray)]
        pages = 1 << (sum(each.nbytes + 16 for each in arrays) // PAGE).bit_length()
        # An instance serves one thread at a time. Making one costs more than a small launch, so it is kept.
        key = threading.get_ident(), pages
        store, exports, end = call.cached(key, lambda: self._instantiate(module, pages), size=pages * PAGE)

        memory = np.frombuffer(exports["memory"].get_buffer_ptr(store), np.uint8)
        addresses = {}
        for array in arrays:
            addresses[id(array)] = end
            memory[end : end + array.nbytes] = array.reshape(-1).view(np.uint8)
            end += array.nbytes + -array.nbytes % 16
        values = [0 if each is None else addresses.get(id(each)) or each.item() for each in call.params]
        exports[call.entry](store, *values)

        memory = exports["memory"].get_buffer_ptr(store)  # The kernel may have grown it.
        results = (np.frombuffer(memory, each.dtype, each.size, addresses[id(each)]) for each in call.outputs)
        return [result.reshape(each.shape).copy() for result, each in zip(results, call.outputs, strict=True)]

    def _instantiate(self, module: wasmtime.Module, pages: int) -> tuple[wasmtime.Store, Any, int]:
        """With where the room for arrays starts: past the module's own memory, and never at the null address."""
        store = wasmtime.Store(self._engine)
        exports = wasmtime.Instance(store, module, []).exports(store)
        return store, exports, (exports["memory"].grow(store, pages + 1) + 1) * PAGE
