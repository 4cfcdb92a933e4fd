"""The decoder of packets, fed as the SDK feeds it."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatrack import InvalidFrameError, InvalidInputError, LimitExceededError, Point
from gatrack._session.reordering import Reorderer, Sent
from gatrack_model.decoding.headers import declared
from gatrack_model.decoding.images import Picture
from gatrack_model.decoding.video import VideoDecoder
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.scenes import Thumbnail
from videos import decoded, encoded

KINDS = {
    "h264": ("h264", 0),
    "h264, B-frames": ("h264", 3),
    "h264, open groups": ("h264", 3, "open-gop=1:slices=2"),
    "hevc": ("hevc", 0),
    "hevc, open groups": ("hevc", 3),
}
WHOLE = Window(Point(80, 48), 160, 40)


@pytest.fixture(scope="module")
def small(clip):
    return [frame[120:216, 60:220] for frame in clip.frames]


@pytest.fixture(scope="module", params=KINDS)
def packets(request, small):
    return encoded(small, *KINDS[request.param])


def pictures(packets, max_pixels=10**6):
    """By index, each one's planes or its error."""
    order, sent, decoder, found = Reorderer(10**8), Sent(), VideoDecoder(max_pixels), {}
    for picture in [each for packet in packets for each in order.push(packet)] + order.flush():
        units = sent.units_for(picture)
        try:
            found[units.index] = decoder.picture(units, None, decoder.check(units))
        except InvalidInputError as error:
            found[units.index] = error
    return found


def crops(packets):
    found = pictures(packets).items()
    return {n: each.cut([WHOLE])[0] for n, each in found if not isinstance(each, Exception)}


def next_keyframe(packets, number):
    return next((each.index for each in packets[number + 1 :] if each.keyframe), len(packets))


def test_each_picture_comes_in_display_order(packets):
    found = crops(packets)
    assert list(found) == list(range(len(packets)))
    for crop, whole in zip(found.values(), decoded(packets), strict=True):
        assert np.abs(crop.astype(int) - WHOLE.cut(whole)).mean() < 2.5


@pytest.mark.parametrize("is_told", [True, False])
def test_after_a_lost_packet_no_picture_is_wrong_and_the_next_keyframe_mends_it(packets, is_told):
    right = crops(packets)
    for lost in range(1, 32):
        rest = packets[:lost] + packets[lost + 1 :]
        found = crops(rest if is_told else [replace(p, number=n) for n, p in enumerate(rest)])
        assert all(np.array_equal(crop, right[index]) for index, crop in found.items()), lost
        assert found.keys() >= {each.index for each in packets[: lost if is_told else 1]}
        assert found.keys() >= set(range(next_keyframe(packets, lost), len(packets)))


def test_damaged_packets_harm_nothing_past_the_next_keyframe(packets, request):
    right, chance = crops(packets), random.Random(0)
    for _ in range(2000 if request.config.getoption("--full") else 30):
        victim = chance.choice(packets[:30])
        data, at = bytearray(victim.data), chance.randrange(len(victim.data))
        size = chance.choice([1, 8, 200, len(data)])
        data[at : at + size] = chance.randbytes(chance.choice([0, size]))
        damaged = [replace(p, data=bytes(data)) if p is victim else p for p in packets]
        found = crops(damaged)
        for index in range(next_keyframe(packets, victim.number), len(packets)):
            assert np.array_equal(found[index], right[index])


def test_a_picture_that_is_cut_short_is_an_error(small):
    packets = encoded(small, "h264", 3)  # FFmpeg's decoder of H.265 often does not notice.
    victim = packets[11]
    found = pictures([replace(p, data=p.data[:-60]) if p is victim else p for p in packets])
    errors = {index for index, each in found.items() if isinstance(each, InvalidFrameError)}
    assert errors - {9} == set(range(11, 20))  # The failed call loses the picture that was due.


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("layout", ["yuv420p10le", "yuvj420p", "yuv422p", "yuv444p", "gbrp"])
def test_every_layout_gives_the_colours_that_ffmpeg_does(small, codec, layout):
    if (codec, layout) == ("h264", "gbrp"):
        layout = "gray"
    packets = encoded(small[:1], codec, layout=layout)
    [found], [whole] = declared(codec, packets[0].data), decoded(packets)
    assert (found.size, found.bits) == ((160, 96), 10 if "10" in layout else 8)
    assert np.abs(crops(packets)[0].astype(int) - WHOLE.cut(whole)).mean() < 2.5


@pytest.fixture(scope="module")
def keyframe(small):
    return encoded(small[:1])


@given(
    st.sampled_from([0, 90, 180, 270]),
    st.booleans(),
    st.sampled_from([1, 2]),
    st.builds(Window, st.builds(Point, *[st.floats(0, 160)] * 2), st.floats(20, 300), st.just(32)),
)
def test_crops_are_those_of_the_upright_picture(keyframe, rotation, mirrored, aspect, window):
    format = replace(keyframe[0].format, rotation=rotation, mirrored=mirrored, pixel_aspect=aspect)
    planes = pictures([replace(keyframe[0], format=format)])[0]
    stored = decoded(keyframe)[0].repeat(aspect, 1)
    upright = np.rot90(stored[:, ::-1] if mirrored else stored, -rotation // 90).copy()
    assert planes.size == upright.shape[1::-1]
    windows = [window, Thumbnail.of(planes.size)]
    pairs = zip(planes.cut(windows), Picture(planes.size, upright).cut(windows), strict=True)
    assert all(np.abs(crop.astype(int) - other).mean() < 6 for crop, other in pairs)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_a_change_to_too_large_a_picture_is_refused_until_it_changes_back(small, clip, codec):
    parts = encoded(small[:3], codec), encoded(clip.frames[:3], codec), encoded(small[:3], codec)
    joined = [packet for part in parts for packet in part]
    found = pictures([replace(p, number=n, index=n) for n, p in enumerate(joined)], 100_000)
    assert [isinstance(each, Exception) for each in found.values()] == [0] * 3 + [1] * 3 + [0] * 3
    assert isinstance(found[3], LimitExceededError)
    assert all("the limit is 100,000 pixels" in str(found[index]) for index in (3, 4, 5))


def test_a_reorder_depth_that_is_too_small_is_named(small):
    packets = encoded(small[:8], "hevc", 3)
    found = pictures([replace(p, format=replace(p.format, reorder_depth=0)) for p in packets[:1]])
    assert "reorder_depth is 0" in str(found[0])


def test_a_keyframe_mends_what_unnoticed_damage_left_in_the_decoder(small):
    packets = encoded(small[:20], "hevc", 3)
    right = crops(packets)
    for byte in range(0, 256, 15):  # In the first parameter set, which the decoder keeps.
        data = packets[0].data[:19] + bytes([byte]) + packets[0].data[20:]
        found = crops([replace(packets[0], data=data), *packets[1:]])
        assert all(np.array_equal(found[index], right[index]) for index in range(10, 20))
