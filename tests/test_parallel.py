"""Concurrent functions that share one pool of worker threads."""

import threading

import pytest
from threadpoolctl import threadpool_info

from faceveil.core.parallel import count_cores, map_threads, run_concurrently


def get_thread_limits():
    return {library["filepath"]: library["num_threads"] for library in threadpool_info()}


def test_concurrent_functions_overlap_and_share_one_worker_per_core():
    barrier, limits = threading.Barrier(3, timeout=30), get_thread_limits()

    def list_workers():
        barrier.wait()
        assert set(get_thread_limits().values()) <= {1}
        return map_threads(lambda _: threading.current_thread(), range(20))

    results = run_concurrently(list_workers, list_workers, lambda: run_concurrently(list_workers)[0])
    assert [len(result) for result in results] == [20] * 3
    assert len({worker for result in results for worker in result}) <= count_cores()
    assert get_thread_limits() == limits


def test_error_in_one_function_stops_the_others():
    def raise_error():
        raise ValueError("The first function failed.")

    def map_until_stopped():
        while True:
            map_threads(str, range(2))

    with pytest.raises(ValueError, match="first function"):
        run_concurrently(raise_error, map_until_stopped)
    assert map_threads(str, range(2)) == ["0", "1"]
