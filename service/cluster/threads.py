"""Ray's own calls wait for minutes if the head is gone, deaf to signals. None may hold up a stop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def aside(call: Callable[..., Any], *given: Any) -> Future[Any]:
    """On a thread that the process will not wait for, as it would for an executor's."""

    def run() -> None:
        try:
            future.set_result(call(*given))
        except Exception as error:
            future.set_exception(error)

    (future := Future[Any]()).set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return future
