"""Parallel execution on threads, worker processes or a Dask cluster."""

import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import lru_cache
from typing import Any, TypeVar

import joblib
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from faceveil.core.errors import FaceveilError, log

Item = TypeVar("Item")
Result = TypeVar("Result")

# An input of at most SHARD_SIZE items is split into small shards, so that it still uses several cores.
SHARD_SIZE, SMALL_SHARD_SIZE = 64, 8
# Further threads would mostly wait for the global interpreter lock.
MAX_THREAD_COUNT = 4
CONNECT_TIMEOUT_SECONDS = 10
# The maximum time for which a cluster may have no workers. Workers from a batch queue may need a longer timeout.
WORKER_TIMEOUT_SECONDS, WORKER_TIMEOUT_VARIABLE = 60, "FACEVEIL_WORKER_TIMEOUT"
WORKER_POLL_SECONDS = 1
# The interval at which a worker checks that its parent process is alive.
PARENT_POLL_SECONDS = 0.2
THREAD_NAME_PREFIX = "faceveil-worker"

_worker_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("worker_pool", default=None)


def count_cores() -> int:
    """Return the number of cores that this process may use, given its CPU affinity and cgroup quota."""
    return joblib.cpu_count()


def create_progress_bar(items: Iterable[Item] | None, label: str, total: int | None = None, unit: str = "it") -> tqdm:
    """Return a progress bar on stderr that appears after 2 s. Outside a terminal, it is updated every 10 s."""
    bar = tqdm(items, desc=label, total=total, unit=unit, delay=2, mininterval=0.5, leave=False)
    if not bar.disable and not bar.fp.isatty():
        bar.mininterval = bar.maxinterval = 10
    return bar


def map_shards(
    function: Callable[[Any], Result],
    items: Any,
    label: str,
    scheduler: str | None = None,
    max_threaded_item_count: int = 0,
    threads: int | None = None,
    shard_size: int | None = None,
) -> Iterator[Result]:
    """Apply `function` to consecutive slices of `items`, and yield the results in order.

    The slices depend only on `len(items)` and `shard_size`, so the number of cores or workers cannot change a result.

    Args:
        function: Takes one slice of `items`.
        items: A sequence that supports slicing.
        label: The description of the progress bar.
        scheduler: The address of a Dask scheduler. By default, one local process runs on each core.
        max_threaded_item_count: The maximum item count for which threads are used, as processes start slowly.
        threads: The thread count. The default is the core count, up to MAX_THREAD_COUNT.
        shard_size: The item count of a slice. The default is SHARD_SIZE, or SMALL_SHARD_SIZE for a small input.
    """
    shard_size = shard_size or (SHARD_SIZE if len(items) > SHARD_SIZE else SMALL_SHARD_SIZE)
    starts = range(0, len(items), shard_size)
    shards = (items[start : start + shard_size] for start in starts)
    if scheduler:
        results = _map_on_cluster(function, shards, scheduler)
    elif len(items) <= max_threaded_item_count:
        results = _map_on_threads(function, shards, threads or min(count_cores(), MAX_THREAD_COUNT))
    else:
        # Starting a process costs as much as a shard or two.
        worker_count = max(1, min(count_cores(), len(starts) // 2))
        pool = joblib.Parallel(
            worker_count, return_as="generator", batch_size=1, initializer=_exit_with_parent, initargs=(os.getpid(),)
        )
        results = pool(joblib.delayed(function)(shard) for shard in shards)
    with create_progress_bar(None, label, len(items), "photo") as bar:
        for result, start in zip(results, starts, strict=True):
            bar.update(min(shard_size, len(items) - start))
            yield result


def _map_on_threads(function: Callable[[Any], Result], shards: Iterable[Any], thread_count: int) -> Iterator[Result]:
    pool = ThreadPoolExecutor(thread_count, THREAD_NAME_PREFIX)
    # Warning filters are process-wide, and concurrent modifications by two threads would not be restored.
    with warnings.catch_warnings(action="ignore"):
        try:
            yield from pool.map(function, shards)
        finally:
            pool.shutdown(cancel_futures=True)


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this worker when its parent has exited, because a killed parent cannot terminate its workers."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(0)

    threading.Thread(target=poll_parent, daemon=True).start()


def _map_on_cluster(function: Callable[[Any], Result], shards: Iterable[Any], scheduler: str) -> Iterator[Result]:
    try:
        from distributed import Client
    except ImportError:
        raise FaceveilError("A scheduler needs Dask. Install faceveil with its `cluster` extra.") from None
    timeout = _get_worker_timeout()
    with Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False) as client:
        # Bound the pending shards per worker, and so the memory for results. Dask retries a lost worker's tasks.
        pending: deque[Any] = deque()
        for shard in shards:
            pending.append(client.submit(function, shard, pure=False))
            if len(pending) > 4 * max(1, sum(client.nthreads().values())):
                yield _wait_for_result(client, pending.popleft(), timeout)
        while pending:
            yield _wait_for_result(client, pending.popleft(), timeout)


def _get_worker_timeout() -> float:
    value = os.environ.get(WORKER_TIMEOUT_VARIABLE) or WORKER_TIMEOUT_SECONDS
    with suppress(ValueError):
        if float(value) > 0:
            return float(value)
    raise FaceveilError(f"{WORKER_TIMEOUT_VARIABLE} is '{value}', and must be a positive number of seconds.")


def _wait_for_result(client: Any, future: Any, timeout: float) -> Any:
    """Return the result of a Dask `future`, unless the cluster has no workers for `timeout` consecutive seconds."""
    deadline = None
    while not future.done():
        with suppress(TimeoutError):
            return future.result(min(timeout, WORKER_POLL_SECONDS))
        if client.nthreads():
            deadline = None
        elif deadline is None:
            deadline = time.monotonic() + timeout
            log.warning(f"The scheduler {client.scheduler.address} has no workers. Waiting up to {timeout:g} s.")
        elif time.monotonic() >= deadline:
            raise FaceveilError(
                f"The scheduler {client.scheduler.address} had no workers for {timeout:g} s. Start one with "
                f"`dask worker {client.scheduler.address}`, or raise {WORKER_TIMEOUT_VARIABLE}."
            )
    return future.result()


def map_threads(function: Callable[[Item], Result], items: Iterable[Item], label: str = "") -> list[Result]:
    """Apply `function` to `items` on one thread per core, and return the results in order.

    Each call is limited to one BLAS thread, which is faster than parallelising within a call. A nested call runs
    sequentially. A non-empty `label` shows a progress bar.
    """
    if _is_worker_thread():
        return list(map(function, items))
    with _share_worker_pool() as pool:
        results = pool.map(function, items)
        return list(create_progress_bar(results, label, len(items)) if label and isinstance(items, Sized) else results)


def run_concurrently(*functions: Callable[[], Any]) -> list[Any]:
    """Call each of `functions` on a thread of its own, and return the results in order.

    Their calls of `map_threads` share one pool, so that the sequential steps of one overlap with the work of another.
    """
    if _is_worker_thread():
        return [function() for function in functions]
    # After an error or a signal the shared pool closes first, which ends each function at its next `map_threads`.
    with ThreadPoolExecutor(len(functions), initializer=_limit_to_one_thread) as callers, _share_worker_pool():
        futures = [callers.submit(copy_context().run, function) for function in functions]
        return [future.result() for future in futures]


def _is_worker_thread() -> bool:
    return threading.current_thread().name.startswith(THREAD_NAME_PREFIX)


@contextmanager
def _share_worker_pool() -> Iterator[ThreadPoolExecutor]:
    """Return this context's pool of one thread per core. The outermost call creates it, and closes it at its end."""
    if pool := _worker_pool.get():
        yield pool
        return
    # Warning filters are process-wide, and concurrent modifications by two threads would not be restored.
    with _limit_to_one_thread(), warnings.catch_warnings():
        token = _worker_pool.set(pool := ThreadPoolExecutor(count_cores(), THREAD_NAME_PREFIX, _limit_to_one_thread))
        try:
            yield pool
        finally:
            _worker_pool.reset(token)
            pool.shutdown(cancel_futures=True)


def _limit_to_one_thread() -> AbstractContextManager[object]:
    """Limit BLAS, and this thread's OpenMP, to one thread. Leaving the returned context restores the limits."""
    return _get_threadpool_controller(len(sys.modules)).limit(limits=1)


@lru_cache(maxsize=1)
def _get_threadpool_controller(module_count: int) -> ThreadpoolController:
    """Return a controller that is cached until `module_count` changes, as scanning the libraries is slow."""
    return ThreadpoolController()
