"""Sessions that are sent H.264 and H.265, through each client."""

from dataclasses import replace

import pytest

import gatrack
from clips import mean_iou
from gatrack import Detection, Frame, RemoveTarget, SetTarget
from gatrack._session.encoding import fill_packets
from gatrack._session.reordering import Reorderer, Sent
from gatrack.v1 import tracker_pb2 as pb
from gatrack_server.transport.streams import LiveBacklog
from harness import RawStream, eventually, set_edit
from videos import decoded, encoded

every_client = pytest.mark.parametrize("connect", ["sync", "async", "local"], indirect=True)


@pytest.fixture(scope="module")
def packets(clip):
    return encoded(clip.frames, "h264", 3)


def outcomes(results):
    """Each result or error."""
    found = []
    while True:
        try:
            found.append(next(results))
        except gatrack.InvalidInputError as error:
            found.append(error)
        except StopIteration:
            return found


def messages(packets):
    order, sent = Reorderer(10**8), Sent()
    for picture in [each for packet in packets for each in order.push(packet)] + order.flush():
        fill_packets(message := pb.Packets(), sent.units_for(picture))
        yield message


@every_client
@pytest.mark.parametrize("kind", [("h264", 0), ("hevc", 3, "", "yuv420p10le")])
def test_packets_give_the_track_of_their_pictures(connect, clip, kind):
    packets, client, tracks = encoded(clip.frames[:24], *kind), connect(jpeg_quality=None), []
    for first, *rest in decoded(packets), packets:
        with client.start_session(first, clip.ball[0]) as session:
            results = list(session.track(rest))
        tracks.append([result.box for result in results])
    assert [(r.frame_id, r.timestamp) for r in results] == [(n, n / 25) for n in range(1, 24)]
    assert mean_iou(*tracks) > 0.97


@every_client
def test_edits_and_detections_apply_to_the_picture_that_they_name(connect, clip, packets):
    extras = {
        4: {"edits": [SetTarget("fish", clip.fish[4])]},
        5: {"edits": [RemoveTarget("nobody")]},
        6: {"edits": [7]},
        14: {"detections": [Detection(clip.ball[14], label="ball")]},
    }
    frames = [Frame(packet, **extras.get(packet.index, {})) for packet in packets[1:20]]
    with connect().start_session(packets[0]) as session:
        found = dict(enumerate(outcomes(session.track(frames)), 1))
    assert [n for n, each in found.items() if isinstance(each, Exception)] == [5, 6]
    assert (found[3].targets, found[4].box) == ({}, clip.fish[4])
    assert (found[13].started, found[14].started) == ((), ("1",))
    assert found[19].targets["1"].box.iou(clip.ball[19]) > 0.7


@every_client
def test_a_gap_costs_the_pictures_up_to_the_next_keyframe(connect, clip, packets):
    with connect().start_session(packets[0], clip.ball[0]) as session:
        found = outcomes(session.track(packets[1:15] + packets[16:]))
    errors = [each for each in found if isinstance(each, gatrack.InvalidFrameError)]
    assert (len(found), len(errors)) == (38, 4)
    assert all("packets are missing" in str(error) for error in errors)
    assert found[-1].box.iou(clip.ball[-1]) > 0.7


@every_client
def test_packets_may_come_in_several_calls_and_again_from_their_start(connect, clip, packets):
    with connect().start_session(packets[0], clip.ball[0]) as session:
        parts = packets[1:6], packets[6:12], [clip.jpegs[12]], packets[:10] * 2
        times = [[result.timestamp for result in session.track(part)] for part in parts]
    assert sorted(times[0] + times[1]) == sorted(each.time_s for each in packets[1:12])
    assert times[2:] == [[None], [n / 25 for n in range(10)] * 2]


@every_client
def test_a_stop_among_b_frames_keeps_the_display_order(connect, packets):
    source, found = iter(packets), []
    with connect().start_session(next(source)) as session:
        while first := next(results := session.track(source), None):
            results.stop()
            found += first, *results
    assert [(r.frame_id, r.timestamp) for r in found] == [(n, n / 25) for n in range(1, 40)]


def test_a_stop_holds_although_the_indexes_always_jump(connect, packets):
    source = (replace(each, index=2 * each.index) for each in packets)
    with connect().start_session(next(source)) as session:
        (results := session.track(source)).stop()
        assert 0 < len(list(results)) < 30


@every_client
def test_update_and_max_side_refuse_packets(connect, packets):
    with pytest.raises(gatrack.InvalidFrameError, match="use track"):
        connect().start_session(packets[0]).update(packets[1])
    with pytest.raises(gatrack.InvalidFrameError, match="max_side"):
        connect(max_side=100).start_session(packets[0])
    with pytest.raises(gatrack.InvalidFrameError, match="no keyframe"):
        connect().start_session(packets[1])


def test_a_live_session_skips_pictures_but_no_packet(connect, clip, packets):
    given = []
    with connect().start_session(packets[0], clip.ball[0], live=True) as session:
        results = session.track(given.append(packet) or packet for packet in packets[1:8])
        eventually(lambda: len(given) == 7)
        results = list(results)
    assert results[0].dropped
    assert [n for r in results for n in (*r.dropped, r.frame_id)] == list(range(1, 8))


def test_a_bare_live_stream_s_dropped_frames_are_still_decoded(served, gate, clip, monkeypatch):
    waiting, put = [], LiveBacklog.put
    monkeypatch.setattr(LiveBacklog, "put", lambda *given: waiting.append(1) or put(*given))
    first, *rest = messages(encoded(clip.frames[:8]))
    frame = pb.Frame(packets=first, edits=[set_edit("0", clip.ball[0])])
    started = served.stub.StartSession(pb.StartSessionRequest(frame=frame))
    stream = RawStream(served.stub, started.session_id, pb.STREAM_MODE_LIVE)
    assert "format" in stream.ask(packets=rest[0]).error.message
    gate.close_after(0)
    for message in first, *rest:
        stream.send(packets=message)
    eventually(lambda: len(waiting) >= 4)
    gate.opened.set()
    kinds = [answer.WhichOneof("outcome") for answer in stream.finish()]
    assert (len(kinds), kinds[-1], set(kinds)) == (8, "result", {"result", "dropped"})


def test_decoders_count_in_a_budget(serve, clip, packets):
    served = serve(decoder_memory_mb=9)
    with served.client.start_session(packets[0], clip.ball[0]) as session:
        assert len(list(session.track(packets[1:5]))) == 4
        assert 4e6 < served.metric("decoder_memory_bytes") < 9e6
        with pytest.raises(gatrack.ServerFullError, match="decoder memory"):
            served.client.start_session(packets[0])
    eventually(lambda: served.metric("decoder_memory_bytes") == 0)
    served.client.start_session(packets[0]).close()


@pytest.mark.parametrize(
    ("fault", "named"),
    [({"codec": 0}, "codec"), ({"rotation": 45}, "rotation"), ({"pixel_aspect": 99}, "aspect")],
)
def test_a_bad_format_is_named(served, clip, packets, fault, named):
    with served.client.start_session(clip.jpegs[0]) as session:
        stream = RawStream(served.stub, session.id)
        format = {"codec": pb.CODEC_H264} | fault
        assert named in stream.ask(packets={"format": format}).error.message


def test_a_server_that_knows_neither_is_sent_no_packets_or_detections(connect, clip, packets):
    with connect().start_session(clip.jpegs[0]) as session:
        encoder = session._encoder
        encoder._info = replace(encoder._info, packets=False, detections=False)
        found = outcomes(session.track([packets[0], Frame(clip.jpegs[1], detections=[])]))
    assert [type(each) for each in found] == [gatrack.UnsupportedError] * 2
