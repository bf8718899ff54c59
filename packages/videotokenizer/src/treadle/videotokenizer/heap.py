import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def return_large_blocks() -> None:
    """Make glibc give freed blocks of 1 MB or more back to the system, for the rest of the process.

    Left alone it puts blocks of up to 32 MB on its heap. There a stream's past frames, which outlive their chunk, land
    between its activations, and the holes that they pin add 100 MB or more. The price is touching fresh pages.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)  # It stops adapting too, and at its default every free would be trimmed.


def return_free_pages() -> None:
    """Make glibc give back what is free in its heap now. Holes that are left there would add up over a long job."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
