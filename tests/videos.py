"""Real video files, written with the encoders that phones and browsers use."""

from fractions import Fraction

import av
import numpy as np

from gatrack import Packet, VideoFormat

_QUICK = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx": {"deadline": "realtime", "cpu-used": "8"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
}


def write_video(path, frames, codec="libx264", *, times_ms=None, options=None, **extras):
    """`extras` are `turn`, `title`, `sound_s`, and attributes of the encoder, such as `pix_fmt`."""
    turn, title, sound_s = (extras.pop(name, None) for name in ("turn", "title", "sound_s"))
    muxing = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=muxing) as container:
        container.metadata["title"] = title or ""
        stream = container.add_stream(codec, 25, options=_QUICK.get(codec, {}) | (options or {}))
        stream.height, stream.width = frames[0].shape[:2]
        sound = container.add_stream("aac", 8000, layout="mono") if sound_s else None
        if turn:
            stream.set_display_rotation(*turn)
        if times_ms:
            extras["time_base"] = Fraction(1, 1000)
        for name, value in extras.items():
            setattr(stream.codec_context, name, value)
        for index, frame in enumerate(frames):
            layout = (
                "bgr24" if frame.itemsize == 1 else "gray16le" if frame.ndim == 2 else "rgb48le"
            )
            image = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format=layout)
            if "colorspace" in extras:
                image = image.reformat(
                    format=stream.pix_fmt, dst_colorspace="BT2020", dst_color_range="MPEG"
                )
                image.colorspace = extras["colorspace"]
            if times_ms:
                image.pts, image.time_base = times_ms[index], extras["time_base"]
            container.mux(stream.encode(image))
        container.mux(stream.encode())
        if sound:
            silence = np.zeros((1, 8000 * sound_s), np.float32)
            samples = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux(sound.encode(samples) + sound.encode())
    return path


def encoded(frames, codec="h264", b_frames=0, tuning="", layout="yuv420p", **showing):
    """Packets straight from an encoder, with a keyframe at every tenth picture."""
    name = {"h264": "x264", "hevc": "x265"}[codec]
    encoder = av.CodecContext.create(f"lib{name}", "w")
    encoder.height, encoder.width = frames[0].shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = layout, Fraction(1, 25), 1
    quiet = _QUICK[f"lib{name}"].get("x265-params", "")
    groups = f"keyint=10:min-keyint=10:scenecut=0:b-adapt=0:bframes={b_frames}"
    parameters = ":".join(filter(None, (groups, quiet, tuning)))
    encoder.options = _QUICK[f"lib{name}"] | {f"{name}-params": parameters}
    units = []
    for index, frame in enumerate(frames):
        image = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="bgr24")
        image.pts = index
        units += encoder.encode(image)
    format = VideoFormat(codec, reorder_depth=min(b_frames, 2), **showing)
    return [
        Packet(bytes(unit), format, unit.is_keyframe, number, unit.pts, unit.pts / 25)
        for number, unit in enumerate(units + encoder.encode())
    ]


def decoded(packets):
    """Their stored pictures, in display order."""
    decoder = av.CodecContext.create(packets[0].format.codec, "r")
    units = [*(av.Packet(packet.data) for packet in packets), None]
    return [frame.to_ndarray(format="bgr24") for unit in units for frame in decoder.decode(unit)]


def as_hdr(frame, curve):
    """BT.709 pixels as HLG (18) or PQ (16) in BT.2020, with white at 203 nits."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (frame[..., ::-1] / 255) ** 2.4 @ np.transpose(to_bt2020)
    if curve == 16:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    else:
        luminance = (nits / 1000 @ [0.2627, 0.6780, 0.0593]).clip(1e-9)
        scene = nits / 1000 * luminance[..., None] ** (-0.2 / 1.2)
        bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return (255 * signal[..., ::-1]).round().astype(np.uint8)
