"""A sequence of launches as a CUDA graph.

Its nodes are added one by one. Capturing a stream would be less code, but while it lasts, any other thread that
waits for the device fails.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any, cast

from cuda.bindings import driver

from kerndex.launch.backend import Clear, Work
from kerndex.launch.cuda_driver import Context, check
from kerndex.launch.cuda_entry import CudaLauncher


class Graph:
    def __init__(self, context: Context, work: Sequence[Work]) -> None:
        self._context, self._work, self._lock = context, work, threading.Lock()
        with context:
            graph, before = check(driver.cuGraphCreate(0)), list[Any]()
            try:
                for each in work:
                    if not isinstance(each, Clear):
                        before = [cast(CudaLauncher, each.launcher).add_to(graph, before, each.operands)]
                    elif each.size:
                        before = [_add_clear(graph, before, each)]
                self._ready = check(driver.cuGraphInstantiate(graph, 0))
            finally:
                driver.cuGraphDestroy(graph)
        # The driver frees one that is still running when it has finished.
        weakref.finalize(self, driver.cuGraphExecDestroy, self._ready).atexit = False

    def __call__(self, stream: int) -> None:
        with self._lock, self._context:
            check(driver.cuGraphLaunch(self._ready, stream))


def _add_clear(graph: Any, before: list[Any], clear: Clear) -> Any:
    node = driver.CUDA_MEMSET_NODE_PARAMS()
    node.dst, node.value, node.elementSize, node.width, node.height = clear.address, 0, 1, clear.size, 1
    return check(driver.cuGraphAddMemsetNode(graph, before, len(before), node, check(driver.cuCtxGetCurrent())))
