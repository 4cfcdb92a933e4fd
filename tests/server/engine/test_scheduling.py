"""The batcher and the budgets, with no model."""

import asyncio
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatrack import ServerFullError
from gatrack_server.engine.batcher import Batcher, Lanes
from gatrack_server.engine.capacity import MemoryBudget, SlotPool


def recording_batcher(batches, max_batch, device):
    async def run_batch(jobs):
        batches.append(jobs)
        await asyncio.sleep(0)
        return [("done", job) for job in jobs]

    batcher = Batcher(run_batch, max_batch, device, lambda *_: None)
    return batcher, asyncio.create_task(batcher.run())


@given(st.lists(st.integers(0, 20), min_size=1, max_size=12), st.integers(1, 9))
def test_batches_are_full_fair_and_answered_in_order(sizes, max_batch):
    requests = [[(owner, turn) for turn in range(size)] for owner, size in enumerate(sizes)]
    batches = []

    async def main():
        batcher, _running = recording_batcher(batches, max_batch, Lanes(1))
        return await asyncio.gather(*map(batcher.submit, requests))

    assert asyncio.run(main()) == [[("done", job) for job in jobs] for jobs in requests]
    assert all(len(batch) == max_batch for batch in batches[:-1])
    turns = [turn for batch in batches for _, turn in batch]
    assert (turns, len(turns)) == (sorted(turns), sum(sizes))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(2, 5), st.integers())
def test_lanes_share_the_work_and_may_finish_in_any_order(sizes, lanes, seed):
    requests = [[(owner, turn) for turn in range(size)] for owner, size in enumerate(sizes)]
    running, peaks, rng = [], [], Random(seed)

    async def run_batch(jobs):
        running.append(jobs)
        peaks.append(len(running))
        for _ in range(rng.randint(1, 9)):
            await asyncio.sleep(0)
        running.remove(jobs)
        return jobs

    async def main():
        batcher = Batcher(run_batch, 4, Lanes(lanes), lambda *_: None)
        serving = asyncio.create_task(batcher.run())
        answers = await asyncio.gather(*map(batcher.submit, requests))
        serving.cancel()
        return answers

    assert asyncio.run(main()) == requests
    assert max(peaks) == min(lanes, sum(sizes))


def test_cancelled_jobs_never_run():
    batches = []

    async def main():
        batcher, _running = recording_batcher(batches, 2, Lanes(1))
        abandoned = asyncio.create_task(batcher.submit(list("abcdef")))
        while not batches:
            await asyncio.sleep(0)
        abandoned.cancel()
        await batcher.submit(["z"])
        return batcher.depth

    assert asyncio.run(main()) == 0
    assert batches == [["a", "b"], ["z"]]


def test_starts_and_steps_take_turns_on_the_device():
    batches = []

    async def main():
        device = Lanes(1)
        (starts, _a), (steps, _b) = (recording_batcher(batches, 1, device) for _ in "ab")
        await asyncio.gather(starts.submit(["start"] * 9), steps.submit(["step"] * 9))

    asyncio.run(main())
    assert batches[1:-1] == [["start"], ["step"]] * 8


@given(st.lists(st.integers(-3, 6)))
def test_a_slot_has_one_owner_and_allocation_is_all_or_nothing(moves):
    pool, held = SlotPool(10), []
    for count in moves:
        if count < 0:
            pool.release(held[count:])
            del held[count:]
        elif count > 10 - len(held):
            with pytest.raises(ServerFullError):
                pool.allocate(count)
        else:
            held += pool.allocate(count)
        assert len(set(held) & set(range(10))) == len(held) == 10 - pool.free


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
