import itertools
import threading

import pytest

from spwood_data.concurrency import map_in_background, prefetch_items

PIPELINES = pytest.mark.parametrize(
    "run_pipeline",
    [prefetch_items, lambda items: map_in_background(int, items)],
    ids=["prefetch_items", "map_in_background"],
)


@PIPELINES
@pytest.mark.parametrize("count", [0, 3, 30])
def test_pipeline_preserves_order(run_pipeline, count):
    assert list(run_pipeline(iter(range(count)))) == list(range(count))


@PIPELINES
def test_pipeline_bounds_lookahead_and_joins_thread_on_close(run_pipeline):
    threads, items = set(threading.enumerate()), itertools.count()
    results = run_pipeline(items)
    assert next(results) == 0
    results.close()
    assert next(items) <= 9
    assert set(threading.enumerate()) <= threads


@PIPELINES
def test_pipeline_propagates_exception_of_producer(run_pipeline):
    with pytest.raises(ZeroDivisionError):
        list(run_pipeline(1 // n for n in range(20, -1, -1)))
