"""The error tree, and its one form on the wire (RFC 9457 problem details)."""

from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, ClassVar, Self


class Error(Exception):
    """Every failure that kerndex reports. `code` is the same locally and remotely."""

    code: ClassVar[str] = "internal"
    status: int = 500
    index: int | None = None
    """In a batch, the position of the call that failed, from 0."""
    is_remote = False
    """Whether it was raised in another process."""

    def within(self, subject: object) -> None:
        """Put what the error is about in front of its message."""
        self.args = (f"{subject}: {str(self).removeprefix(f'{subject}: ')}",)

    def with_status(self, status: int) -> Self:
        """For the few cases in which HTTP has a more exact status than the code's own."""
        self.status = status
        return self

    def to_problem(self) -> dict[str, Any]:
        problem = {
            "type": f"urn:kerndex:error:{self.code}",
            "title": self.code.replace("_", " "),
            "status": self.status,
            "code": self.code,
            # A message may quote a name that is not valid Unicode, and must still be sent.
            "detail": str(self).encode(errors="backslashreplace").decode(),
        }
        return problem if self.index is None else {**problem, "index": self.index}

    @staticmethod
    def from_problem(problem: Mapping[str, Any]) -> "Error":
        kinds = {kind.code: kind for kind in Error.__subclasses__()}
        error = kinds.get(problem["code"], Error)(problem["detail"])
        error.status, error.index, error.is_remote = problem["status"], problem.get("index"), True
        return error


class NotFound(Error):
    code, status = "not_found", 404


class Unavailable(Error):
    """The kernel exists, but nothing here can run it; or a tool or device is missing."""

    code, status = "unavailable", 409


class Conflict(Error):
    code, status = "conflict", 409


class ArgumentMismatch(Error):
    code, status = "argument_mismatch", 422


class InvalidArtifact(Error):
    code, status = "invalid_artifact", 422


class DuplicateArtifact(Error):
    code, status = "duplicate_artifact", 422


class Corrupt(Error):
    code, status = "corrupt", 500


class Untrusted(Error):
    code, status = "untrusted", 403


class Unauthorized(Error):
    code, status = "unauthorized", 401


class LimitExceeded(Error):
    code, status = "limit_exceeded", 422


class Overloaded(Error):
    code, status = "overloaded", 503


class KernelCrashed(Error):
    code, status = "kernel_crashed", 500


class DeadlineExceeded(Error):
    code, status = "deadline_exceeded", 504


class BufferLost(Error):
    code, status = "buffer_lost", 410


class Unreachable(Error):
    code, status = "unreachable", 502


class about:
    """`with about("grid"):` names the subject of any kerndex error raised inside."""

    def __init__(self, subject: object) -> None:
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Error):
            error.within(self._subject)


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    import difflib

    known = list(known)
    if nearest := difflib.get_close_matches(str(word)[:200], known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"expected one of: {', '.join(known)}" if known else "there are none"
