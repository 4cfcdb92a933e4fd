"""The looks that one decoded frame needs: its crops, their trips to the device, their outcome."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from gatrack.errors import InvalidBoxError
from gatrack.masks import RunLengths
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.marks import Mark
from gatrack_model.tracking.motion import FrameSize, Motion, Pursuit, Search, Steering
from gatrack_server.decoding import Picture
from gatrack_server.device import Device
from gatrack_server.runner import Detection, StartJob, StepJob


class Outcome(NamedTuple):
    motion: Motion
    window: Window
    found: Detection

    def mask(self, size: FrameSize) -> RunLengths | None:
        box = self.motion.visible_box(size)
        if box is None or self.found.mask is None:
            return None
        return self.window.paste(self.found.mask, box, *size)


class Crops(NamedTuple):
    starts: list[StartJob]
    steps: list[StepJob]


@dataclass
class Looks:
    """Most targets take one look. Clicks, lost targets and masks that are cut off take more."""

    size: FrameSize
    rules: Steering
    slots: dict[str, int]
    pursuits: dict[str, Pursuit]
    marks: dict[str, Mark]
    searches: dict[str, Search]

    def cut(self, picture: Picture) -> Crops:
        return Crops(
            [
                StartJob(picture.cut(view), mark.prompt(view, self.size))
                for mark in self.marks.values()
                for view in mark.views(self.size, self.rules)
            ],
            [
                StepJob(picture.cut(s.window), s.prior, self.slots[n])
                for n, s in self.searches.items()
            ],
        )

    async def take(
        self, cut: Callable[["Looks"], Awaitable[Crops]], device: Device
    ) -> dict[str, Outcome]:
        """`cut` decodes the frame and calls `Looks.cut`, away from the event loop."""
        outcomes, again = await self._take(await cut(self), device)
        while again.marks or again.searches:
            crops = await cut(again)
            settled, again = await again._take(crops, device)
            outcomes |= settled
        return outcomes

    async def _take(self, crops: Crops, device: Device) -> tuple[dict[str, Outcome], "Looks"]:
        size, rules = self.size, self.rules
        outcomes, again = {}, Looks(size, rules, self.slots, self.pursuits, {}, {})
        started = iter(await device.starts.submit(crops.starts))
        jobs = iter(crops.starts)
        for name, mark in self.marks.items():
            views = [(view, next(started)) for view in mark.views(size, rules)]
            *_, crop = (next(jobs).crop for _ in views)
            if mark.box is None:
                again.marks[name] = _sized(name, mark, views)
                continue
            [(view, found)] = views
            if found.mask is not None and (missed := mark.missed_click(view, found.mask)):
                raise InvalidBoxError(
                    f"target {name!r}: no one object was found under its points, as "
                    f"({missed.x:g}, {missed.y:g}) is left out; try other points, or a box"
                )
            # A caller's box stands, while one found for clicks is bettered by this closer look.
            refined = view.to_frame(found.box).intersection(size.box) if mark.clicks else None
            outcomes[name] = Outcome(rules.first_motion(refined or mark.box, crop), view, found)

        detections = await device.steps.submit(crops.steps)
        for (name, search), found in zip(self.searches.items(), detections, strict=True):
            try:
                again.searches[name] = self.pursuits[name].send((found.box, found.score))
            except StopIteration as end:
                outcomes[name] = Outcome(end.value, search.window, found)
        return outcomes, again


def _sized(name: str, mark: Mark, views: list[tuple[Window, Detection]]) -> Mark:
    findings = [(view.to_frame(found.box), found.score) for view, found in views if found.box.area]
    if not findings:
        raise InvalidBoxError(f"target {name!r}: no object was found at its points; try a box")
    return mark.sized(findings)
