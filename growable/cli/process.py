"""Process-wide allocator, thread and torch settings. Only the CLI applies them; `import growable` does not."""

import ctypes
import gc
import os
import platform
import sys

lazy import torch
lazy from loky import cpu_count

# Parameter numbers of glibc's mallopt().
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8

IS_GLIBC = platform.libc_ver()[0] == "glibc"


def release_memory() -> None:
    """Return free heap memory to the system. After an edit, many free blocks have sizes that no step allocates."""
    if IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def configure_process() -> None:
    """Apply the settings and import torch. Call this first: torch reads the environment variables on import."""
    if IS_GLIBC:
        # By default each step's large buffers go back to the system, and are faulted in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_ARENA_MAX, 1)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large buffers
    # Kernels are cached by shape, and each edit leaves stale ones. The default 1,024 hold over 500 MB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "256")
    # Each torch call releases the GIL, and must not wait the default 5 ms for the checkpoint writer to yield it.
    sys.setswitchinterval(1e-4)
    gc.disable()  # importing torch creates many objects and no garbage
    torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))  # torch ignores a container's CPU quota
    gc.freeze()
    gc.enable()
    torch.set_flush_denormal(True)
