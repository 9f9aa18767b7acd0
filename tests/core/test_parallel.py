"""`ordered_map` is `map`, on as many threads as it is given and no more."""

import random
import threading
import time

import pytest

from weightsmith.core.parallel import ordered_map


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_item_is_called_once_and_in_order_with_few_ahead(threads):
    rng, called = random.Random(threads), []
    pauses = [rng.choice([0, 0, 0.002]) for _ in range(100)]

    def call(number):
        time.sleep(pauses[number])
        called.append(number)
        return -number

    for number, result in enumerate(ordered_map(call, range(100), threads)):
        assert result == -number
        assert max(called) <= number + 2 * threads + 2
    assert sorted(called) == list(range(100))


@pytest.mark.parametrize("threads", [2, 4])
def test_the_callers_thread_is_one_of_them(threads):
    used, all_are_in = set(), threading.Event()

    def call(_):
        used.add(threading.current_thread())
        if len(used) >= threads:
            all_are_in.set()
        return all_are_in.wait(30)

    assert all(ordered_map(call, range(20), threads))
    assert len(used) == threads
    assert threading.current_thread() in used


def test_the_first_error_comes_after_the_results_before_it():
    def call(number):
        if number >= 2:
            raise ValueError(number)
        time.sleep(0.05)
        return number

    results = ordered_map(call, range(9), 3)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(ValueError, match="2"):
        next(results)
