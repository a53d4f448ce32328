"""A seccomp filter, through libseccomp: the system calls that computing needs, and no others."""

import ctypes
import errno
import fcntl
import os
import termios
from collections.abc import Iterator

from kerndex.formats.errors import Unavailable

_FREE = """
    brk madvise mbind get_mempolicy set_mempolicy membarrier mincore mlock mlock2 mmap mprotect mremap msync munlock
    munmap memfd_create ftruncate
    futex futex_waitv rseq set_robust_list set_tid_address exit exit_group restart_syscall
    sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_getscheduler sched_get_priority_max
    sched_get_priority_min getcpu getpriority
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack pause
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage
    getpid getppid gettid getuid geteuid getgid getegid getrlimit getrandom sysinfo uname getcwd
    open openat close read readv pread64 write writev pwrite64 lseek getdents64 dup dup2 dup3 pipe pipe2 eventfd2
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    recvfrom recvmsg getsockname getsockopt
"""
"""Landlock decides which files open. A name that this architecture lacks is passed over."""

_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_ALL_THREADS = 4
"""SCMP_FLTATR_CTL_TSYNC. The CUDA driver has started some by now."""
_EQUAL, _MASKED = 4, 7
_CLONE_THREAD = 0x10000
_PR_SET_NAME, _PR_GET_NAME = 15, 16


class _Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("how", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


def restrict(with_devices: bool) -> None:
    """Any other call fails with ENOSYS, at which the C library falls back from a new call to an old one."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise Unavailable("libseccomp.so.2 is not installed") from None
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ERRNO | errno.ENOSYS))
    _check(library.seccomp_attr_set(rules, _ALL_THREADS, 1))
    for name, comparison in _allowed(with_devices):
        if (number := library.seccomp_syscall_resolve_name(name.encode())) >= 0:
            given = (1, ctypes.byref(comparison)) if comparison else (0, None)
            _check(library.seccomp_rule_add_array(rules, _ALLOW, number, *given))
    _check(library.seccomp_load(rules))
    library.seccomp_release(rules)


def _allowed(with_devices: bool) -> Iterator[tuple[str, _Comparison | None]]:
    yield from ((name, None) for name in (*_FREE.split(), *["ioctl"] * with_devices))
    yield "clone", _Comparison(0, _MASKED, _CLONE_THREAD, _CLONE_THREAD)
    commands = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL)
    for name, argument, values in (
        ("kill", 0, [os.getpid()]),
        ("tgkill", 0, [os.getpid()]),
        ("prlimit64", 2, [0]),  # With no new limit: it only reads.
        ("sendto", 4, [0]),  # With no address: to the peer that the socket has.
        ("prctl", 0, [_PR_SET_NAME, _PR_GET_NAME]),
        ("fcntl", 1, [*commands, fcntl.F_ADD_SEALS]),
        ("ioctl", 1, [] if with_devices else [termios.FIONBIO, termios.FIOCLEX, termios.TCGETS]),
    ):
        yield from ((name, _Comparison(argument, _EQUAL, value)) for value in values)


def _check(result: int) -> None:
    if result:
        raise Unavailable(f"seccomp cannot be used: {os.strerror(-result)}")
