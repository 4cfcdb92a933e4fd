"""What `track` says on standard error about how far it has got."""

import click
from tqdm import tqdm

from gatrack.video import Video
from gatrack_cli.commands.following import Tracked


class Progress:
    def __init__(self, video: Video, start: int, end: int | None, hidden: bool) -> None:
        self.frames = range(0)
        """From the lowest frame tracked to the highest."""
        self._live = video.live
        self._dropped = 0
        stops = [stop for stop in (video.frame_count, None if end is None else end + 1) if stop]
        self._bar = tqdm(total=min(stops) - start if stops else None, unit="frame", disable=hidden)

    def watch(self, tracked: Tracked) -> Tracked:
        for pixels, result in tracked:
            frame = result.frame_id
            so_far = self.frames or range(frame, frame + 1)
            self.frames = range(min(frame, so_far.start), max(frame + 1, so_far.stop))
            if result.dropped:
                self._dropped += len(result.dropped)
                self._bar.set_postfix(dropped=self._dropped, refresh=False)
            self._bar.update(1 + len(result.dropped))
            yield pixels, result

    def close(self) -> None:
        self._bar.close()
        if self._live:
            summary = f"Dropped {self._dropped} of {len(self.frames)} frames to stay current"
            click.echo(summary, err=True)
