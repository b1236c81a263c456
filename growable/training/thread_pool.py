"""Data parallelism over CPU cores.

torch's intra-op threads synchronize at a barrier after every timestep of a layer. That wastes much of a small layer's
time, and nearly all of any layer's when another process is busy. Python threads that each process a shard of the batch
synchronize twice per step, and block instead of spinning.
"""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch


class _ThreadPoolState(threading.local):
    """Thread-local, so that a background thread never submits work to the training thread's pool."""

    size = 1  # threads, including the owner
    core_count = 0  # the owner's intra-op thread count before the pool started; 0 without a pool
    executor: ThreadPoolExecutor | None = None


_pool = _ThreadPoolState()


def get_core_count() -> int:
    return _pool.core_count or torch.get_num_threads()


def get_pool_size() -> int:
    return _pool.size


def set_intra_op_threads(thread_count: int) -> None:
    """Set the calling thread's intra-op thread count.

    A background thread must use 1. Otherwise it starts a second OpenMP team; with more threads than cores libgomp
    stops spinning, and every barrier then sleeps for the rest of the process.
    """
    torch.get_num_threads()  # torch initializes a thread on first use, which would undo the next line
    torch.set_num_threads(thread_count)


def start_thread_pool(size: int, intra_op_thread_count: int) -> None:
    """Start a pool of `size` threads, including the caller, that each use `intra_op_thread_count` cores."""
    if (size, intra_op_thread_count) == (_pool.size, torch.get_num_threads()):
        return
    if _pool.executor:
        _pool.executor.shutdown()
    flushes_denormals = torch.tensor(1e-40).mul(1).item() == 0

    def initialize_thread() -> None:
        set_intra_op_threads(intra_op_thread_count)
        torch.set_flush_denormal(flushes_denormals)

    _pool.size = size
    _pool.core_count = get_core_count()
    _pool.executor = ThreadPoolExecutor(size - 1, initializer=initialize_thread) if size > 1 else None
    set_intra_op_threads(intra_op_thread_count)


def stop_thread_pool() -> None:
    """Stop the pool and return all cores to torch, for work that is not sharded, such as surgery."""
    start_thread_pool(1, get_core_count())
    _pool.core_count = 0


@contextmanager
def suspend_thread_pool() -> Generator[None]:
    """Give all cores to the calling thread and run mapped functions serially, which suits a few large operations."""
    size = _pool.size
    intra_op_thread_count = torch.get_num_threads()
    _pool.size = 1
    set_intra_op_threads(get_core_count())
    try:
        yield
    finally:
        _pool.size = size
        set_intra_op_threads(intra_op_thread_count)


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map `function` over `items`, assigned round-robin to the pool. `function` must set its own grad mode."""
    size = min(_pool.size, len(items))

    def map_shard(index: int) -> list[R]:
        return [function(item) for item in items[index::size]]

    if _pool.executor is None or size < 2:
        return [function(item) for item in items]
    futures = [_pool.executor.submit(map_shard, index) for index in range(1, size)]
    try:
        local_results = map_shard(0)
    finally:
        wait(futures)
    results = [local_results, *(future.result() for future in futures)]
    return [results[index % size][index // size] for index in range(len(items))]
