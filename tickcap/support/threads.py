"""Work on other cores, with only a few items in memory at a time."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")
THREADS = 0 if sys.platform == "emscripten" else min(os.cpu_count() or 1, 4)  # none in a browser


@contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """It waits for no thread at the end: the collector may end a generator with any lock held."""
    threads = ThreadPoolExecutor(count)
    try:
        yield threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def ahead(items: Iterator[A], count: int = 1) -> Iterator[A]:
    """The same items, made on another thread up to `count` before the caller asks for them."""
    if not THREADS:
        yield from items
        return
    with _threads(1) as thread:
        coming = deque(thread.submit(next, items, None) for _ in range(count))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item


def in_parallel(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Like `map`, with only a few items in memory at a time."""
    if not THREADS:
        yield from map(function, items)
        return
    with _threads(THREADS) as threads:
        coming: deque[Future[B]] = deque()
        for item in items:
            coming.append(threads.submit(function, item))
            if len(coming) > THREADS:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
