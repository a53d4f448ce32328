"""A child process's end."""

import ctypes
import resource
import signal

_PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Writing a core would hold up the news of a crash.


def explain_exit(code: int, subject: str) -> str:
    if code >= 0:
        return f"{subject} exited with status {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:  # Most real-time signals have none.
        name = f"signal {-code}"
    hint = "by someone else, or for lack of memory" if name == "SIGKILL" else signal.strsignal(-code)
    return f"{subject} was killed by {name} ({hint})"
