"""The batcher and the budgets, with no model."""

import asyncio
import threading
import time
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gatrack_model.backends.backend import Backend
from gatrack_model.tracking.values import Found, Start, Step
from gatrack_server.engine.batcher import Batcher
from gatrack_server.engine.capacity import MemoryBudget


class Echo:
    """A backend whose crops are pairs of numbers, and which answers each with itself."""

    side_by_side, batch_size = True, Backend.batch_size

    def __init__(self, max_batch, lanes=1, during=lambda _: None):
        self.max_batch, self.lanes, self._during = max_batch, lanes, during
        self.batches, self.running, self.peak = [], [], 0
        self.opened = threading.Event()

    def run(self, batch):
        self.running.append(crops := [*map(tuple, batch.crops.tolist())])
        self.peak = max(self.peak, len(self.running))
        self.batches.append(crops)
        try:
            assert self.opened.wait(30)
            self._during(crops)
        finally:
            self.running.remove(crops)
        return Found(batch.crops, [], [])


def job(owner, size, kind=Step):
    crops = np.array([(owner, turn) for turn in range(size)])
    found = yield Step(crops, crops, [0] * size) if kind is Step else Start(crops, [None] * size)
    return found.boxes.tolist() == crops.tolist()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.0005)


def serve(backend, main):
    async def run():
        with Batcher(backend, 1, lambda *_: None) as batcher:
            try:
                return await main(batcher)
            finally:
                backend.opened.set()

    return asyncio.run(run())


async def queued_behind_a_batch(batcher, backend, jobs, crops):
    """The jobs all wait, in this order, by the time that the lane is free."""
    first = batcher.submit(job(-1, 1))
    await until(lambda: backend.running)
    results = list(map(batcher.submit, jobs))
    await until(lambda: batcher.depth == crops)
    backend.opened.set()
    assert await first
    del backend.batches[0]
    return results


@settings(max_examples=40)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.integers(4, 9))
def test_batches_are_full_fair_and_answered_in_order(sizes, max_batch):
    async def main(batcher):
        jobs = [job(*item) for item in enumerate(sizes)]
        return await asyncio.gather(*await queued_behind_a_batch(batcher, echo, jobs, sum(sizes)))

    echo = Echo(max_batch)
    assert all(serve(echo, main))
    assert all(len(batch) == max_batch for batch in echo.batches[:-1])
    turns = [turn for batch in echo.batches for turn in sorted(turn for _, turn in batch)]
    assert (turns, len(turns)) == (sorted(turns), sum(sizes))


@settings(max_examples=40)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(2, 5), st.integers())
def test_lanes_share_the_work_and_may_finish_in_any_order(sizes, lanes, seed):
    async def main(batcher):
        results = [batcher.submit(job(*item)) for item in enumerate(sizes)]
        await until(lambda: echo.peak == min(lanes, sum(sizes)))
        echo.opened.set()
        return await asyncio.gather(*results)

    rng = Random(seed)
    echo = Echo(4, lanes, lambda _: time.sleep(rng.random() / 1000))
    assert all(serve(echo, main))
    assert echo.peak == min(lanes, sum(sizes))


def test_lanes_that_only_upload_side_by_side_split_no_frame():
    async def main(batcher):
        echo.opened.set()
        return await batcher.submit(job(0, 8))

    echo = Echo(64, lanes=2)
    echo.side_by_side = False
    assert serve(echo, main)
    assert list(map(len, echo.batches)) == [8]


def test_cancelled_crops_never_run_and_no_batch_overtakes_those_that_do():
    async def main(batcher):
        abandoned = batcher.submit(job(0, 1))
        await until(lambda: echo.running)
        abandoned.cancel()
        never, successor = batcher.submit(job(1, 6)), batcher.submit(job(2, 1))
        await until(lambda: batcher.depth == 7)
        never.cancel()
        echo.opened.set()
        return await successor, batcher.depth

    echo = Echo(2, lanes=2)
    assert serve(echo, main) == (True, 0)
    assert (echo.batches, echo.peak) == ([[(0, 0)], [(2, 0)]], 1)


def test_starts_and_steps_take_turns_on_the_device():
    async def main(batcher):
        jobs = [job(0, 9, Start), job(1, 9)]
        await asyncio.gather(*await queued_behind_a_batch(batcher, echo, jobs, 18))

    serve(echo := Echo(1), main)
    assert [owner for [(owner, _)] in echo.batches] == [0, 1] * 9


def test_a_failed_batch_fails_the_frames_in_it_and_no_others():
    async def main(batcher):
        jobs = [job(0, 5), job(1, 1), job(2, 1), job(3, 2)]
        results = await queued_behind_a_batch(batcher, echo, jobs, 9)
        return await asyncio.gather(*results, return_exceptions=True)

    echo = Echo(2, during=lambda crops: 1 / ((1, 0) not in crops))
    assert list(map(type, serve(echo, main))) == [ZeroDivisionError] * 2 + [bool] * 2
    assert echo.batches == [[(0, 0), (1, 0)], [(2, 0), (3, 0)], [(3, 1)]]


def test_a_crowd_of_large_frames_keeps_no_small_one_waiting_for_their_end():
    async def main(batcher):
        results = [batcher.submit(job(owner, 40)) for owner in range(10)]
        results.append(batcher.submit(job(99, 1)))
        echo.opened.set()
        return await asyncio.gather(*results)

    echo = Echo(2, during=lambda _: time.sleep(0.001))
    assert all(serve(echo, main))
    owners = [owner for batch in echo.batches for owner, turn in batch if turn == 39 or owner == 99]
    assert owners[0] == 99


def test_frames_are_decoded_only_a_little_ahead_of_the_network():
    def noted(owner):
        begun.append(owner)
        return (yield from job(owner, 1))

    async def main(batcher):
        results = [batcher.submit(noted(owner)) for owner in range(50)]
        await until(lambda: echo.running and batcher.depth == 4)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(until(lambda: len(begun) > 6), 0.1)
        echo.opened.set()
        return await asyncio.gather(*results)

    begun = []
    echo = Echo(2)
    assert all(serve(echo, main))


@given(st.lists(st.integers(1, 15), max_size=12))
def test_memory_is_granted_in_order_and_within_its_budget(sizes):
    budget, granted = MemoryBudget(10), []

    async def use(index, size):
        async with budget.reserve(size):
            granted.append(index)
            assert budget.used <= 10 or budget.used == size
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*(use(*item) for item in enumerate(sizes)))

    asyncio.run(main())
    assert (granted, budget.used) == (list(range(len(sizes))), 0)
