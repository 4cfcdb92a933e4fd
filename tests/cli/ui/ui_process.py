"""`gatrack ui` as a process, and videos for it."""

import csv
import http.client
import io
import json
import re
import subprocess
import time
from contextlib import closing
from urllib.parse import quote

import psutil

import gatrack
from gatrack_cli.commands.demo_clip import FRAME_RATE, HEIGHT, WIDTH
from gatrack_cli.formats.outputs import VideoWriter
from harness import GATRACK


class Ui:
    def __init__(self, folder, *arguments):
        self.command = [*GATRACK, "ui", f"--folder={folder}", *map(str, arguments)]
        self.folder, self.port = folder, 0

    def __enter__(self):
        command = [*self.command, f"--port={self.port}"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url, port, self.token, self.key = re.search(
            r"(http://127.0.0.1:(\d+)/\?token=(\w+)#?(\w*))", self.process.stdout.readline()
        ).groups()
        self.port = int(port)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    @property
    def video_url(self):
        return f"{self.url.partition('#')[0]}#{self.key}"

    def holds_files(self):
        """Of the open video."""
        return any(self.key in file.path for file in psutil.Process(self.process.pid).open_files())

    def send(self, method, path, body=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers.setdefault("Authorization", f"Bearer {self.token}")
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response, response.read()

    def ask(self, path="", method="GET", status=200, raw=None, **body):
        """About the open video, as its page asks."""
        response, data = self.send(
            method,
            f"/api/videos{self.key and '/'}{self.key}{path}",
            json.dumps(body) if body else raw,
            Origin=f"http://127.0.0.1:{self.port}",
            Content_Type="application/json",
        )
        assert response.status == status, data
        return json.loads(data) if "json" in response.headers["Content-Type"] else data

    def upload(self, path, status=200):
        self.key = ""
        answer = self.ask(f"?name={quote(path.name)}", "POST", status, path.read_bytes())
        self.key = answer.get("key", "")
        return answer

    def settled(self):
        while (state := self.ask())["reading"] or state["run"]["active"]:
            time.sleep(0.05)
        return state

    def mark(self, frame, box, target=None):
        return self.ask("/marks", "POST", frame=frame, box=list(box), target=target)["target"]

    def track(self):
        self.ask("/run", "POST")
        assert self.settled()["run"]["problem"] is None

    def rows(self):
        return list(csv.DictReader(io.StringIO(self.ask("/export/csv").decode())))

    def boxes(self, target=0):
        return {int(r["frame"]): box_of(r) for r in self.rows() if r["target"] == str(target)}


def box_of(row):
    sides = [row[name] for name in gatrack.Box._fields]
    return gatrack.Box(*map(float, sides)) if row["x"] else None


def write_video(path, frames, times=None):
    with closing(VideoWriter(path, FRAME_RATE, WIDTH, HEIGHT)) as movie:
        for index, frame in enumerate(frames):
            movie.write(frame, index, times and times[index])
    return path


def unique_copy(video, folder):
    """The same pictures, but a project of their own: players ignore an MP4's free box."""
    padding = str(folder).encode()
    path = folder / video.name
    path.write_bytes(video.read_bytes() + (8 + len(padding)).to_bytes(4) + b"free" + padding)
    return path
