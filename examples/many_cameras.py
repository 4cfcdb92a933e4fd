"""Follows a target in each of many cameras, from one process. Their video goes on as it came.

python examples/many_cameras.py cameras.txt HOST:PORT

Each line of the list is NAME ADDRESS X,Y,WIDTH,HEIGHT, and a video file may stand in for a camera.
"""

import shlex
import sys
import threading
from contextlib import suppress
from pathlib import Path

import gatrack

printing = threading.Lock()


def say(name, text, file=sys.stdout):
    with printing:
        print(name, text, file=file, flush=True)


def follow(client, name, address, box):
    video = gatrack.open_video(address, reconnect_s=600)
    if video.has_packets:
        frames = (gatrack.Frame(packet, packet.index) for packet in video.packets)
    else:
        frames = (gatrack.Frame(frame.pixels, frame.index, frame.time_s) for frame in video.frames)
    with client.start_session(next(frames), box, live=video.live) as session:
        results = session.track(frames)
        while True:
            try:
                for result in results:
                    say(name, f"{result.frame_id} {result.box}")
                return
            except gatrack.InvalidFrameError as error:  # The next keyframe mends the picture.
                say(name, f"skips {error}", sys.stderr)


def main(listing, server):
    def run(name, *rest):
        try:
            address, box = rest
            follow(client, name, address, [float(number) for number in box.split(",")])
        except gatrack.SessionClosedError:  # Ctrl-C has closed the client.
            pass
        except (gatrack.GatrackError, ValueError) as error:
            failed.append(name)
            say(name, f"failed: {error}", sys.stderr)

    lines = map(shlex.split, Path(listing).read_text(encoding="utf-8-sig").splitlines())
    failed = []
    with gatrack.Client(server) as client, suppress(KeyboardInterrupt):
        threads = [threading.Thread(target=run, args=line, daemon=True) for line in lines if line]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
