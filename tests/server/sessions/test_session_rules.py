"""The rules of a session's life, which are the same in a server's memory and in a store."""

import contextlib
from functools import cache, partial

import grpc
import numpy as np
import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

from clips import encode
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.tracker_pb2_grpc import TrackerStub
from harness import RawStream, Served, eventually, set_edit
from tools import Valkey

MEMORY, ONE_REPLICA, TWO_REPLICAS = "memory", "one replica", "two replicas"
TWO_WORKERS = "two workers"
OK, NOT_FOUND, SUPERSEDED, FULL = "OK", "SESSION_NOT_FOUND", "SESSION_SUPERSEDED", "SERVER_FULL"
LIMIT = 2
TOKENS = [f"token-{number:016}" for number in range(2000)]
JPEG = encode(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))

# Valkey's clock cannot be set, so every deadline in it is brought forward instead.
AGE_THE_STORE = """
for _, key in ipairs(redis.call("KEYS", "*")) do
  if redis.call("TYPE", key).ok == "zset" then
    for _, member in ipairs(redis.call("ZRANGE", key, 0, -1)) do
      redis.call("ZINCRBY", key, -ARGV[1], member)
    end
  end
  local left_ms = redis.call("PTTL", key)
  if left_ms >= 0 then redis.call("PEXPIRE", key, left_ms - ARGV[1]) end
end
"""


def outcome(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return dict(error.trailing_metadata())["gatrack-error"].removeprefix("ERROR_CODE_")
    return OK


class Caller:
    """One token's calls to one server."""

    def __init__(self, stub, token):
        for method in "StartSession", "Track", "GetSession", "EndSession":
            metadata = [("authorization", f"Bearer {token}")]
            setattr(self, method, partial(getattr(stub, method), metadata=metadata))

    def start(self, key="", frame_id=0):
        frame = pb.Frame(id=frame_id, encoded=JPEG, edits=[set_edit("a", (16, 12, 24, 20))])
        started = self.StartSession(pb.StartSessionRequest(frame=frame, request_key=key * 16))
        # A repeated start gives the first frame's answer too, however far the session has come.
        assert started.answer.frame_id == frame_id
        return started.session_id

    def open(self, session_id, **claim):
        return RawStream(self, session_id, **claim)

    def track(self, session_id, frames=0, **claim):
        """A whole stream, after which any replica finds all that it did."""
        stream = self.open(session_id, **claim)
        for _ in range(frames):
            stream.send(encoded=JPEG, id=99)
        stream.finish()

    def describe(self, session_id):
        return self.GetSession(pb.GetSessionRequest(session_id=session_id)).session

    def end(self, session_id, claim=""):
        self.EndSession(pb.EndSessionRequest(session_id=session_id, claim=claim))

    def every_call(self, session_id):
        return {outcome(call, session_id) for call in (self.describe, self.track, self.end)}


class Deployment:
    def __init__(self, kind, stack):
        self._tokens, self._store = iter(TOKENS), None
        # Only the test moves a server's clock, and a short timeout makes it sweep often. A store's
        # clock runs, so there the timeout must outlast any test.
        self._timeout_s = 0.1 if kind in (MEMORY, TWO_WORKERS) else 3600
        options = {"tokens": ",".join(TOKENS), "max_sessions_per_token": LIMIT}
        options |= {"idle_timeout_s": self._timeout_s, "drain_delay_s": 0}
        if kind == TWO_WORKERS:
            options["workers"] = 2
        elif kind != MEMORY:
            options["store"] = stack.enter_context(Valkey()).url
            self._store = stack.enter_context(redis.Redis.from_url(options["store"]))
        count = 2 if kind == TWO_REPLICAS else 1
        self._servers = [stack.enter_context(Served.start(**options)) for _ in range(count)]
        self._stubs = [server.stub for server in self._servers]
        if kind == TWO_WORKERS:
            self._stubs = [TrackerStub(stack.enter_context(c)) for c in self._servers[0].channels()]

    def callers(self):
        """A new token at each of two replicas or workers, or twice at the only server."""
        token = next(self._tokens)
        return Caller(self._stubs[0], token), Caller(self._stubs[-1], token)

    def elapse(self, timeouts):
        seconds = timeouts * self._timeout_s
        for server in self._servers:
            server.clock.now += seconds
        if self._store:
            self._store.eval(AGE_THE_STORE, 0, round(1000 * seconds))

    def expire_all(self):
        caller, _ = self.callers()
        newest = caller.start()
        self.elapse(1.1)
        eventually(lambda: outcome(caller.describe, newest) == NOT_FOUND)


@pytest.fixture(scope="module")
def deployments():
    """By kind, each started when it is first asked for. Tests are kept apart by their tokens."""
    with contextlib.ExitStack() as stack:
        yield cache(lambda kind: Deployment(kind, stack))


@pytest.fixture(params=[MEMORY, ONE_REPLICA, TWO_REPLICAS, TWO_WORKERS])
def deployment(request, deployments):
    return deployments(request.param)


def test_a_session_is_described_as_of_its_last_frame(deployment):
    one, other = deployment.callers()
    session_id = one.start(frame_id=7)
    new = other.describe(session_id)
    assert (new.session_id, new.width, new.height, new.attached) == (session_id, 64, 48, False)
    assert (new.frames_applied, new.last_answer.frame_id) == (1, 7)
    stream = one.open(session_id)
    assert (one.describe(session_id).attached, other.describe(session_id).attached) == (True, True)
    answer = stream.ask(encoded=JPEG, id=8, sequence=5)
    stream.finish()
    later = other.describe(session_id)
    assert (later.frames_applied, later.sequence, later.attached) == (2, 5, False)
    assert later.last_answer == answer


def test_a_numbered_frame_applies_once(deployment):
    one, other = deployment.callers()
    stream = one.open(session_id := one.start())
    assert stream.ask(encoded=JPEG, sequence=5).HasField("result")
    assert "not from 6" in stream.ask(encoded=JPEG, sequence=5).error.message
    stream.finish()
    stream = other.open(session_id)
    assert "not from 6" in stream.ask(encoded=JPEG, sequence=5).error.message
    stream.finish()
    assert one.describe(session_id).frames_applied == 2


def test_a_repeated_start_finds_its_session_even_at_the_limit(deployment):
    one, other = deployment.callers()
    one.track(session_id := one.start("k"), frames=1)
    assert other.start("k") == session_id
    one.start()
    assert other.start("k") == session_id
    assert other.describe(session_id).frames_applied == 2


def test_only_the_same_key_frame_and_token_repeat_a_start(deployment):
    a, b, c = (deployment.callers()[0] for _ in range(3))
    ids = {a.start("k"), a.start("k", frame_id=1), b.start("k"), b.start("l"), c.start(), c.start()}
    assert len(ids) == 6


def test_another_token_s_session_is_as_unknown_as_one_that_never_was(deployment):
    owner, _ = deployment.callers()
    stream = owner.open(session_id := owner.start(), claim="c")
    for stranger in deployment.callers():
        assert stranger.every_call(session_id) == stranger.every_call("never") == {NOT_FOUND}
        # To be refused as superseded would tell that the session exists.
        assert outcome(stranger.track, session_id, claim="d", resume=True) == NOT_FOUND
        assert outcome(stranger.end, session_id, "d") == NOT_FOUND
    assert stream.ask(encoded=JPEG).HasField("result")
    stream.finish()


@pytest.mark.parametrize("release", ["end", "expiry"])
def test_a_token_has_its_limit_until_a_session_goes(deployment, release):
    one, other = deployment.callers()
    older = one.start()
    deployment.elapse(0.6)
    other.start()
    assert outcome(one.start) == outcome(other.start) == FULL
    assert outcome(deployment.callers()[0].start) == OK
    if release == "end":
        other.end(older)
    else:
        deployment.elapse(0.6)
        eventually(lambda: outcome(other.describe, older) == NOT_FOUND)
    assert [outcome(one.start), outcome(other.start)] == [OK, FULL]


@pytest.mark.parametrize(
    ("claim", "attempt", "resume", "expected"),
    [
        ("c", 3, True, OK),
        ("c", 2, True, OK),
        ("c", 1, True, SUPERSEDED),
        ("c", 1, False, SUPERSEDED),
        ("d", 3, True, SUPERSEDED),
        ("d", 0, False, OK),
        ("", 0, False, OK),
    ],
)
def test_which_stream_takes_over_from_a_claim_s_second_attempt(
    deployment, claim, attempt, resume, expected
):
    one, other = deployment.callers()
    older = one.open(session_id := one.start(), claim="c", attempt=2)
    assert outcome(other.track, session_id, claim=claim, attempt=attempt, resume=resume) == expected
    if expected == OK:
        assert outcome(older.answer) == SUPERSEDED
    else:
        older.send(encoded=JPEG)
        older.finish()
        assert other.describe(session_id).frames_applied == 2


@pytest.mark.parametrize("successor", ["d", ""])
def test_a_claim_can_be_resumed_until_another_stream_opens(deployment, successor):
    one, other = deployment.callers()
    session_id = one.start()
    assert outcome(one.track, session_id, claim="c", resume=True) == SUPERSEDED
    one.track(session_id, claim="c")
    assert outcome(other.track, session_id, claim="c", attempt=1, resume=True) == OK
    other.track(session_id, claim=successor)
    assert outcome(one.track, session_id, claim="c", attempt=2, resume=True) == SUPERSEDED


@pytest.mark.parametrize("claim", ["d", ""])
def test_an_end_needs_the_latest_claim_or_none(deployment, claim):
    one, other = deployment.callers()
    one.track(session_id := one.start(), claim="c")
    stream = one.open(session_id, claim="d")
    assert outcome(one.end, session_id, "c") == outcome(other.end, session_id, "c") == SUPERSEDED
    assert stream.ask(encoded=JPEG).HasField("result")
    other.end(session_id, claim)
    assert outcome(stream.answer) == NOT_FOUND
    assert one.every_call(session_id) == other.every_call(session_id) == {NOT_FOUND}


def test_a_repeated_start_does_not_bring_an_ended_session_back(deployment):
    one, other = deployment.callers()
    one.end(session_id := one.start("k"))
    assert outcome(other.start, "k") == outcome(other.describe, session_id) == NOT_FOUND


def test_a_session_ends_once(deployment):
    one, other = deployment.callers()
    # A replica that happens to check on its session in between hides the fault.
    for _ in range(3):
        stream = one.open(session_id := one.start())
        other.end(session_id)
        assert outcome(one.end, session_id) == outcome(stream.answer) == NOT_FOUND


@pytest.mark.parametrize("frames", [0, 1])
def test_a_stream_puts_off_expiry_and_other_calls_do_not(deployment, frames):
    one, other = deployment.callers()
    active, idle = one.start(), one.start("k")
    deployment.elapse(0.6)
    other.track(active, frames)
    other.describe(idle)
    other.start("k")
    assert outcome(other.track, idle, claim="c", resume=True) == SUPERSEDED
    deployment.elapse(0.6)
    eventually(lambda: outcome(one.describe, idle) == NOT_FOUND)
    assert one.every_call(idle) == other.every_call(idle) == {NOT_FOUND}
    assert one.describe(active).frames_applied == 1 + frames


def test_a_silent_stream_expires_with_its_session(deployment):
    one, other = deployment.callers()
    stream = one.open(session_id := one.start())
    deployment.elapse(1.1)
    assert outcome(stream.answer) == NOT_FOUND
    deployment.elapse(1.1)  # A write that was on its way has the old deadline.
    assert one.every_call(session_id) == other.every_call(session_id) == {NOT_FOUND}


def test_the_key_of_an_expired_session_starts_afresh(deployment):
    one, other = deployment.callers()
    one.track(one.start("k"), frames=1, claim="c")
    deployment.expire_all()
    assert other.describe(session_id := other.start("k")).frames_applied == 1
    assert outcome(one.track, session_id, claim="c", resume=True) == SUPERSEDED


CLAIMS = st.sampled_from(["c", "d"])
STREAMS = st.fixed_dictionaries(
    {"frames": st.integers(0, 1)}, optional={"claim": CLAIMS, "attempt": st.integers(0, 2)}
)
RESUMED = st.fixed_dictionaries(
    {"claim": CLAIMS, "attempt": st.integers(0, 2), "resume": st.just(True)}
)
CALLS = st.one_of(
    st.tuples(st.sampled_from(["start", "start", "start", "expire"]), st.just({})),
    st.tuples(st.just("track"), STREAMS),
    st.tuples(st.just("track"), RESUMED),
    st.tuples(st.just("end"), st.fixed_dictionaries({}, optional={"claim": CLAIMS})),
)
WHO = st.sampled_from(["owner", "owner", "owner", "stranger"])
STEPS = st.tuples(CALLS, WHO, st.integers(0, 1), st.sampled_from("kkklm"))


def play(deployment, steps):
    """Each step's outcome, and what the other replica then says of its session."""
    callers = {who: deployment.callers() for who in ("owner", "stranger")}
    ids, seen = {key: callers["owner"][0].start(key) for key in "kl"}, []
    for (call, options), who, replica, key in steps:
        caller, session_id = callers[who][replica], ids.get(key, "never")
        if call == "expire":
            deployment.expire_all()
            continue
        if call != "start":
            result = outcome(getattr(caller, call), session_id, **options)
        elif (result := outcome(caller.start, key)) == OK and who == "owner":
            ids[key] = session_id = caller.start(key)
        witness = callers["owner"][1 - replica]
        found = outcome(witness.describe, session_id) == OK and witness.describe(session_id)
        seen.append((call, result, found and (found.frames_applied, found.attached)))
    return seen


@settings(max_examples=30)
@given(st.lists(STEPS, min_size=12, max_size=24))
def test_any_calls_have_the_same_outcomes_in_memory_and_in_a_store(deployments, steps):
    expected = play(deployments(MEMORY), steps)
    assert play(deployments(ONE_REPLICA), steps) == expected
    assert play(deployments(TWO_REPLICAS), steps) == expected
    assert play(deployments(TWO_WORKERS), steps) == expected
