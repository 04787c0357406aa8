"""Thread pools for work that releases the GIL, such as decoding images."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

type ProgressCallback = Callable[[float, int], None]  # receives the completed and total counts

_MAX_THREADS = 8  # each may hold a whole scene
_BUFFER_SIZE = 8  # items in flight between a background thread and its caller


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    on_progress: ProgressCallback | None = None,
) -> list[Result]:
    """Apply `function` to `items` in order. An exception or Ctrl-C cancels the pending items."""
    results = []
    with ThreadPoolExecutor(min(_MAX_THREADS, os.process_cpu_count() or 1)) as pool:
        try:
            # Starting a thread can take longer than one small item.
            for result in (pool.map if len(items) > 1 else map)(function, items):
                results.append(result)
                if on_progress:
                    on_progress(len(results), len(items))
        finally:
            pool.shutdown(cancel_futures=True)
    return results


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, none of which may be None, while a thread produces the next few."""
    pool = ThreadPoolExecutor(1)
    try:
        results = pool.map(lambda _: next(items, None), itertools.count(), buffersize=_BUFFER_SIZE)
        while (item := next(results)) is not None:
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_background[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Apply `function` in one background thread, while the calling thread produces `items`."""
    with ThreadPoolExecutor(1) as pool:
        yield from pool.map(function, items, buffersize=_BUFFER_SIZE)
