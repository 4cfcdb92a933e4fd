"""A model as a tracker in this process, with the server's runner and motion but no transport."""

from gatrack import Box
from gatrack_model.tracking.marks import Mark
from gatrack_model.tracking.motion import FrameSize, Motion
from gatrack_server.runner import Runner, StartJob, StepJob


def pursue(pursuit, look) -> Motion:
    """`look` gives a search's box and score."""
    try:
        search = next(pursuit)
        while True:
            search = pursuit.send(look(search))
    except StopIteration as end:
        return end.value


class DirectTracker:
    def __init__(self, model) -> None:
        self._runner, self._rules = Runner(model, slots=1, max_batch=1), model.rules

    def init(self, frame, box: Box) -> None:
        self._size = FrameSize(*frame.shape[1::-1])
        self._motion = Motion(box.intersection(self._size.box))
        window = self._motion.window(self._size, self._rules)
        prompt = Mark(self._motion.box).prompt(window, self._size)
        self.remember(self._runner.start([StartJob(window.cut(frame), prompt)])[0].changes, True)

    def update(self, frame) -> Box | None:
        looks = []

        def look(search) -> tuple[Box, float]:
            looks.extend(self._runner.step([StepJob(search.window.cut(frame), search.prior, 0)]))
            return looks[-1].box, looks[-1].score

        self._motion = pursue(self._motion.pursuit(self._size, self._rules), look)
        if not self._motion.lost:
            self.remember(looks[-1].changes, False)
        return self._motion.visible_box(self._size)

    def remember(self, changes: dict, first: bool) -> None:
        self._runner.write({0: changes})
