"""Every call that only Linux has."""

import contextlib
import ctypes
import fcntl
import io
import mmap
import os
import resource
import select
import signal
from pathlib import Path

from trtpool.errors import ProtocolError

Poller = select.epoll
READABLE, WRITABLE = select.EPOLLIN, select.EPOLLOUT

_libc = ctypes.PyDLL(None, use_errno=True)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG = 1
_MAP_FIXED = 0x10
# conda's Python is built for an older C library, so its `os` and `fcntl` know nothing of memfd.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
_SEALS = _F_SEAL_SEAL | _F_SEAL_SHRINK | _F_SEAL_GROW


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def create_memory(nbytes: int) -> io.FileIO:
    """Anonymous shared memory: /dev/shm's size does not limit it, and no crash can leave it behind."""
    descriptor = _checked(_libc.memfd_create(b"trtpool", _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    file = io.FileIO(descriptor, "r+")
    file.truncate(nbytes)
    fcntl.fcntl(file, _F_ADD_SEALS, _SEALS)
    return file


def sealed_size(file: io.FileIO) -> int:
    """The size of a peer's memory. Were it able to shrink, reading it could kill a worker with SIGBUS."""
    try:
        writable = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        if (
            writable
            and fcntl.fcntl(file, _F_GET_SEALS) == _SEALS
            and (size := os.fstat(file.fileno()).st_size)
        ):
            return size
    except OSError:
        pass
    raise ProtocolError("shared memory must be a writable memfd whose size is sealed")


def make_private(address: int, nbytes: int) -> None:
    """Put zeroed pages of this process's own in the place of shared ones."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    place = ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
    _checked(_libc.mmap(*place, access, flags, -1, ctypes.c_long(0)))


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process, even inside a stuck native call, when its parent is gone."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def is_stopped(child: int) -> bool:
    try:
        return os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0)


def usable_cores() -> int:
    return len(allowed_cores())


def confine(thread: int, cores: set[int]) -> None:
    """0 is the calling thread."""
    with contextlib.suppress(OSError):  # The cores allowed have changed.
        os.sched_setaffinity(thread, cores)


def has_cores_to_spare() -> bool:
    return usable_cores() >= 8


def current_core() -> int:
    return int(_libc.sched_getcpu())


def threads_named(name: str) -> list[int]:
    """This process's, oldest first."""
    found = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            found += [int(thread.name)] if (thread / "comm").read_text().strip() == name else []
    return sorted(found)


def reuse_freed_memory() -> None:
    """By default glibc returns a large request's memory to the kernel, and faults it in again for the next.

    That takes three quarters of the time for a 19 MB gRPC request.
    """
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it allows.
    _libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def allow_many_files() -> None:
    """Each client and each segment of its memory takes a descriptor; the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Bell:
    """Lets one thread wake another that is polling."""

    def __init__(self) -> None:
        self._file = io.FileIO(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "r+")
        self.fileno = self._file.fileno
        self.close = self._file.close

    def ring(self) -> None:
        os.eventfd_write(self.fileno(), 1)

    def clear(self) -> None:
        self._file.read(8)
