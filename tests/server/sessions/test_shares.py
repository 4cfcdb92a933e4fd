"""One token cannot lock the others out."""

import contextlib

import numpy as np
import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

import gatrack
from gatrack_server.sessions.shares import Shares, Tally, most_for_one
from tools import Valkey

ALICE, BOB = "alice-0123456789abcdef", "bob-0123456789abcdefgh"


@given(
    st.integers(1, 60),
    st.integers(1, 6),
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), max_size=40),
)
def test_what_is_kept_for_a_token_stays_free(total, count, requests):
    owners, counts = [*map(str, range(count))], np.zeros((2, count), np.int64)
    shares, other = (Shares("things", total, Tally(owners, counts, row)) for row in range(2))
    shares.check("0", most_for_one(total, count))
    held = dict.fromkeys(owners, 0)
    for index, asked in requests:
        with contextlib.suppress(gatrack.ServerFullError):
            (shares, other)[asked % 2].take(owner := owners[index % count], asked)
            held[owner] += asked
    owed = [max(total // (2 * count) - each, 0) for each in held.values()]
    assert sum(owed) <= shares.free == total - sum(held.values())
    for owner, rest in zip(owners, owed, strict=True):
        shares.check(owner, rest)


@pytest.mark.parametrize(
    ("limit", "stored", "detach", "words"),
    [
        ({"max_sessions": 8}, False, True, "8 sessions"),
        ({"max_sessions": 8}, True, False, "8 sessions"),
        ({"max_targets": 16}, False, False, "16 slots"),
        ({"max_targets": 16}, True, False, "16 slots"),
        ({"session_memory_mb": 2}, False, True, " targets"),
        ({}, True, True, "session store's memory"),
    ],
)
def test_abandoned_sessions_leave_other_tokens_room(serve, clip, limit, stored, detach, words):
    def start(client):
        return client.start_session(
            clip.jpegs[0], [clip.ball[0]] * (1 if words == " targets" else 2)
        )

    with Valkey(maxmemory="12mb") as valkey, contextlib.ExitStack() as stack:
        store = {"store": valkey.url, "drain_delay_s": 0} if stored else {}
        address = serve(tokens=f"{ALICE},{BOB}", **limit, **store).server.address
        alice, bob = (stack.enter_context(gatrack.Client(address, token=t)) for t in (ALICE, BOB))
        sessions = []
        with pytest.raises(gatrack.ServerFullError, match=f"this token has .*{words}"):
            while True:
                sessions.append(start(alice))
                if detach:
                    sessions[-1].detach()
        assert len(sessions) >= 5
        with start(bob) as session:
            assert session.update(clip.jpegs[1]).targets
        for session in sessions:
            alice.end_session(session.id)
        start(alice).close()
        with redis.Redis.from_url(valkey.url) as stored_keys:
            assert not stored_keys.keys("gatrack:bytes:*")
