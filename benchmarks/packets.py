"""Packets beside JPEGs, through a real RTSP server and a real gatrack server on loopback.

    python benchmarks/packets.py crowd/video.mp4 uav123/person9 otb/Car4 [--only ROW]

They are a 1080p video, and two sequences: one that many cameras show, and an easy one.
"""

import json
import multiprocessing
import random
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import count, islice, pairwise
from pathlib import Path
from statistics import fmean, median
from types import SimpleNamespace

import av
import click
import numpy as np
import psutil

import gatrack
from gatrack._private_server import PrivateServer
from gatrack._session.reordering import Reorderer, Sent
from gatrack_model.decoding.video import VideoDecoder

MEDIAMTX = Path(__file__).parents[1] / ".tools/bin/mediamtx"
SPAWN = multiprocessing.get_context("spawn")
CROWD_BOX = 1293, 455, 83, 213
CAMERA = "bframes=0:keyint=60:scenecut=0:bitrate=3000"
# A starved client is stopped for all but a share of each such period, as under a CPU quota.
PERIOD_S = 0.1


def encode(source, path, length, codec="libx264", tuning="", rate=30, **how):
    """`how` may give a `layout`, a `turn` in degrees, and an `uneven` rate."""
    with av.open(source) as old, av.open(path, "w") as new:
        quiet = ":log-level=none" * (codec == "libx265")
        options = {"preset": "superfast", f"{codec[3:]}-params": tuning + quiet}
        stream = new.add_stream(codec, rate, options=options)
        stream.width, stream.height = old.streams.video[0].width, old.streams.video[0].height
        stream.pix_fmt, stream.codec_context.time_base = (
            how.get("layout", "yuv420p"),
            Fraction(1, 300),
        )
        if turn := how.get("turn"):
            stream.width, stream.height = stream.height, stream.width
            stream.set_display_rotation(turn)
        for number, frame in enumerate(islice(old.decode(video=0), length)):
            if turn:
                pixels = np.rot90(frame.to_ndarray(format="bgr24"), -turn // 90)
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="bgr24")
            frame.pts = number * 300 // rate + number // 3 * 17 * how.get("uneven", 0)
            frame.time_base, frame.pict_type = Fraction(1, 300), 0
            new.mux(stream.encode(frame))
        new.mux(stream.encode())
    return path


@contextmanager
def rtsp_camera(path, folder, loss=0.0):
    """Plays the file's packets again and again, at their own pace. Gives the address."""

    def publish():
        chance, began = random.Random(1), time.monotonic()
        with av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as output:
            for lap in count():
                with av.open(path) as source:
                    video = source.streams.video[0]
                    stream = stream if lap else output.add_stream_from_template(video)  # noqa: F821
                    for packet in islice(source.demux(video), video.frames):
                        packet.pts += lap * video.duration
                        packet.dts += lap * video.duration
                        due = began + float(packet.dts * packet.time_base)
                        if stopped.wait(due - time.monotonic()):
                            return
                        packet.stream = stream
                        if chance.random() >= loss:
                            output.mux(packet)
                            playing.set()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"rtspAddress": place, "rtspTransports": ["tcp"], "paths": {"cam": {}}}
    settings |= dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {"logLevel": "error"}
    (folder / "mediamtx.yml").write_text(json.dumps(settings))
    url, stopped, playing = f"rtsp://{place}/cam", threading.Event(), threading.Event()
    with subprocess.Popen([MEDIAMTX, folder / "mediamtx.yml"]) as server:
        try:
            time.sleep(0.5)
            (publisher := threading.Thread(target=publish, daemon=True)).start()
            assert playing.wait(10)
            yield url
            stopped.set()
            publisher.join()
        finally:
            server.kill()


@contextmanager
def counting_relay(address):
    """Gives its address, and a list that holds the bytes that have gone to the server."""

    def copy(source, sink, total):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                total[0] += len(data)
                sink.sendall(data)

    def accept():
        host, port = address.rsplit(":", 1)
        ends = listener.accept()[0], socket.create_connection((host, int(port)))
        for each in ends:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=copy, args=[*ends[::-1], [0]], daemon=True).start()
        copy(*ends, sent)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        sent = [0]
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", sent


def pictures(video, form):
    if form == "packets":
        return (gatrack.Frame(each, each.index) for each in video.packets)
    return (gatrack.Frame(each.pixels, each.index, each.time_s) for each in video.frames)


def follow(client, source, form, box, end=None, on_result=lambda: None):
    """Each result or error, with the time and the CPU time at which it came."""
    video, found = gatrack.open_video(source, end=end), []
    frames = pictures(video, form)
    with client.start_session(next(frames), box, live=video.live) as session:
        results = session.track(frames)
        while True:
            try:
                outcome = next(results)
            except gatrack.InvalidFrameError:
                outcome = None
            except StopIteration:
                return found
            found.append((outcome, time.monotonic(), time.process_time()))
            on_result()


def follow_apart(address, source, form, end, pipe):
    with gatrack.Client(address) as client:
        seen = count()
        pipe.send(
            follow(client, source, form, CROWD_BOX, end, lambda: next(seen) == 45 and pipe.send(0))
        )


def client_process(address, url, form, end, share=None):
    ours, theirs = SPAWN.Pipe()
    (child := SPAWN.Process(target=follow_apart, args=[address, url, form, end, theirs])).start()
    theirs.close()
    ours.recv()
    while share and not ours.poll(share * PERIOD_S):
        psutil.Process(child.pid).send_signal(signal.SIGSTOP)
        time.sleep((1 - share) * PERIOD_S)
        psutil.Process(child.pid).send_signal(signal.SIGCONT)
    found = ours.recv()
    child.join()
    return found


def served(server):
    """The CPU seconds and the megabytes of the server's processes."""
    family = [parent := psutil.Process(server.process.pid), *parent.children(True)]
    cpu_s = sum(sum(each.cpu_times()[:2]) for each in family)
    return cpu_s, sum(each.memory_info().rss for each in family) / 1e6


def camera(given):
    own = sum(len(packet.data) for packet in gatrack.open_video(given.camera).packets)
    with rtsp_camera(given.camera, given.folder) as url:
        for form in "frames", "packets":
            with counting_relay(given.server.address) as (address, sent):
                found = client_process(address, url, form, 299)
            (_, began, cpu_s), (_, ended, last_cpu_s) = found[30], found[-1]
            print(
                f"{form}: upload {sent[0] * 8 / 10e6:.1f} Mbit/s, {sent[0] / own:.2f} times the "
                f"video's; client {(last_cpu_s - cpu_s) / (ended - began):.4f} cores; "
                f"{len(found)} of 299 tracked"
            )


def starved(given):
    with rtsp_camera(given.camera, given.folder) as url:
        for form, share in ("frames", 0.15), ("frames", 0.05), ("packets", 0.05):
            found = client_process(given.server.address, url, form, 330, share)
            delays = [came - result.timestamp for result, came, _ in found]
            ages = [delay - min(delays) for delay in delays[46:]]
            pause = max(b[1] - a[1] for a, b in pairwise(found))
            print(
                f"{form}, running {share:.0%} of the time: {len(ages)} results, "
                f"older than the freshest by {median(ages):.2f} s "
                f"(median) and {max(ages):.2f} s (most); the longest pause is {pause:.2f} s"
            )


def file(given):
    for form in ("frames", "packets") * 3:
        before = served(given.server)[0] + time.process_time()
        found = follow(given.client, given.video, form, CROWD_BOX)
        cpu_ms = 1000 * (served(given.server)[0] + time.process_time() - before) / len(found)
        rate = (len(found) - 1) / (found[-1][1] - found[0][1])
        print(f"{form}: {rate:.0f} frames/s, {cpu_ms:.1f} ms of CPU a frame in both processes")


def agreement(given):
    b_frames = "keyint=30:bframes=3"
    kinds = {
        "B-frames": {"tuning": b_frames},
        "open groups": {"tuning": f"{b_frames}:open-gop=1"},
        "H.265 in 10 bits": {"codec": "libx265", "tuning": b_frames, "layout": "yuv420p10le"},
        "rotation": {"tuning": b_frames, "turn": 90},
        "a variable rate": {"tuning": b_frames, "uneven": True},
    }
    with gatrack.Client(given.server.address, jpeg_quality=None) as client:
        for name, how in kinds.items():
            path = encode(given.easy / "video.mp4", given.folder / "easy.mp4", 150, **how)
            tracks = [
                follow(client, path, form, box_of(given.easy)) for form in ("frames", "packets")
            ]
            pairs = [(a[0], b[0]) for a, b in zip(*tracks, strict=True)]
            assert all((a.frame_id, a.timestamp) == (b.frame_id, b.timestamp) for a, b in pairs)
            print(f"{name}: mean IoU {fmean(a.box.iou(b.box) for a, b in pairs):.3f}")


def loss(given):
    def neighbour():
        return [r.box for r, *_ in follow(given.client, given.easy / "video.mp4", "packets", box)]

    tuning, box = "bframes=0:keyint=30:scenecut=0", box_of(given.easy)
    path = encode(given.easy / "video.mp4", given.folder / "lossy.mp4", 659, tuning=tuning)
    alone = neighbour()
    with rtsp_camera(path, given.folder, loss=0.01) as url, ThreadPoolExecutor() as threads:
        beside = threads.submit(lambda: time.sleep(2) or neighbour())
        found = [outcome for outcome, *_ in follow(given.client, url, "packets", box, 500)]
    steps = [b.frame_id - a.frame_id - 1 for a, b in pairwise(filter(None, found))]
    print(
        f"{sum(map(bool, found))} results and {found.count(None)} errors; the longest stretch "
        f"without a result is {max(steps)} frames, with a keyframe every 30; "
        f"the neighbour's track is {'the same' if beside.result() == alone else 'CHANGED'}"
    )


def cost_of_cameras(path, folder, box, cameras):
    """The CPU time for a frame, and the memory, of a server that has only these."""
    with (
        PrivateServer(max_load=100) as server,
        gatrack.Client(server.address) as client,
        rtsp_camera(path, folder) as url,
        ThreadPoolExecutor(cameras) as threads,
    ):
        seen = []
        job = partial(follow, client, url, "packets", box, 80, lambda: seen.append(1))
        runs = [threads.submit(job) for _ in range(cameras)]
        time.sleep(4)
        before, (cpu_s, _) = len(seen), served(server)
        time.sleep(4)
        frames, (later_s, memory) = len(seen) - before, served(server)
        for run in runs:
            run.result()
    return 1000 * (later_s - cpu_s) / frames, memory


def growth(given):
    box, tuning = box_of(given.many), "bframes=0:keyint=10:scenecut=0"
    path = encode(given.many / "video.mp4", given.folder / "many.mp4", 200, tuning=tuning, rate=10)
    for cameras in 2, 20:
        each_ms, memory = cost_of_cameras(path, given.folder, box, cameras)
        print(f"{cameras} cameras: {each_ms:.2f} ms a frame, {memory:.0f} MB")
    packets = list(gatrack.open_video(path).packets)
    for laps in 1, 10:
        numbered = enumerate(packets * laps)
        frames = (replace(each, number=n, index=n, earlier=()) for n, each in numbered)
        marked = (
            gatrack.Frame(p, edits=[gatrack.SetTarget("0", box)] * (p.index % len(packets) == 0))
            for p in frames
        )
        with given.client.start_session(next(marked)) as session:
            before = served(given.server)[0]
            length = sum(1 for _ in session.track(marked))
            cpu_s, memory = served(given.server)
        each_ms = 1000 * (cpu_s - before) / length
        print(f"{length + 1} frames: {each_ms:.2f} ms a frame, {memory:.0f} MB")


def decoder_memory(path):
    """The megabytes that each of eight decoders takes, and those that it reserves."""
    order = Reorderer(10**8)
    ordered = [each for p in gatrack.open_video(path, end=29).packets for each in order.push(p)]
    decoders = []
    for number in range(9):
        before = before if number > 1 else psutil.Process().memory_info().rss  # noqa: F821
        decoders.append(decoder := VideoDecoder(10**8))
        for units in map(Sent().units_for, ordered):
            decoder.picture(units, None, room := decoder.check(units))
    return (psutil.Process().memory_info().rss - before) / 8e6, room / 1e6


def memory(given):
    deep = encode(
        given.video, given.folder / "deep.mp4", 30, "libx265", "bframes=3", layout="yuv420p10le"
    )
    kinds = {"H.264": given.camera, "H.264 with B-frames": given.video, "H.265 in 10 bits": deep}
    for name, path in kinds.items():
        with ProcessPoolExecutor(1, SPAWN) as apart:
            taken, reserved = apart.submit(decoder_memory, path).result()
        print(f"{name}: a 1080p decoder takes {taken:.0f} MB, and reserves {reserved:.0f} MB")


def box_of(sequence):
    first = (sequence / "groundtruth_rect.txt").read_text().splitlines()[0]
    return [float(number) for number in first.split(",")]


ROWS = {row.__name__: row for row in (camera, file, starved, agreement, loss, growth, memory)}


@click.command()
@click.argument("video", type=Path)
@click.argument("many", type=Path)
@click.argument("easy", type=Path)
@click.option("--only", type=click.Choice(ROWS), multiple=True)
def main(only, **paths):
    with (
        tempfile.TemporaryDirectory() as folder,
        PrivateServer() as server,
        gatrack.Client(server.address) as client,
    ):
        given = SimpleNamespace(**paths, folder=Path(folder), server=server, client=client)
        if {"camera", "starved", "memory"} & set(only or ROWS):
            given.camera = encode(given.video, given.folder / "camera.mp4", 300, tuning=CAMERA)
        for name in only or ROWS:
            print(f"\n{name}")
            ROWS[name](given)


if __name__ == "__main__":
    main()
