"""How `accurate` crops and moves. Its boxes are exact, but end with the crop."""

from typing import cast

import numpy as np

from gatrack_model.formats.thresholds import AccurateThresholds
from gatrack_model.tracking import motion
from gatrack_model.tracking.crops import search_side
from gatrack_model.tracking.searcher import MIN_TARGET_SIDE, Search, Searcher
from gatrack_model.tracking.values import Array


class AccurateSearcher(Searcher):
    def _usual_windows(self, known: Array) -> tuple[Array, Array]:
        momentum = cast(AccurateThresholds, self._limits).momentum
        return motion.centers(known) + momentum * known["move"], self._sides(known["box"][:, 2:])

    def _sides(self, sizes: Array) -> Array:
        sides = self._limits.context * search_side(sizes[:, 0], sizes[:, 1])
        # Padding around a large target would only make its mask coarser.
        sides = np.minimum(sides, np.maximum(max(self.size), 1.5 * sizes.max(1)))
        return cast(Array, np.maximum(sides, self._limits.min_window_side)[:, None].repeat(2, 1))

    def _is_cut_off(self, search: Search, seen: Array) -> Array:
        cut_off, pixel = np.zeros(len(seen), bool), search.sides / self.model.crop_size
        for sign, frame_edge in (-1, 0), (1, self._far_corner):
            edges = seen[:, :2] + sign * seen[:, 2:4] / 2
            # A mask ends on whole pixels, so rounding must not decide at exactly one.
            at_window_edge = search.sides / 2 - np.abs(edges - search.centers) <= 1.001 * pixel
            # At the frame's own edge there is no more to see.
            cut_off |= (at_window_edge & (sign * (frame_edge - edges) > 1.001 * pixel)).any(1)
        return cut_off

    def _closer(self, known: Array, first: Search, seen: Array, cut_off: Array) -> Search:
        sizes = np.where(cut_off[:, None], np.maximum(first.sizes, seen[:, 2:4]), first.sizes)
        local = np.ones(len(seen), bool)
        return first._replace(centers=seen[:, :2], sides=self._sides(sizes), local=local)

    def _settled(self, usual: Array, seen: Array) -> tuple[Array, Array]:
        centers, sizes, far_corner = seen[:, :2], seen[:, 2:4], self._far_corner
        shown = np.hstack([centers - sizes / 2, sizes])
        # A target that is leaving the frame shows less of itself, but gets no smaller.
        gaps = np.minimum(centers, far_corner - centers) - sizes / 2
        leaving = gaps.min(1, keepdims=True) < sizes.max(1, keepdims=True) / 20
        sizes = np.where(leaving, np.maximum(usual, sizes), sizes)
        sizes = usual + self._limits.size_rate * seen[:, 4:] * (sizes - usual)
        sizes = np.minimum(np.maximum(sizes, MIN_TARGET_SIDE), far_corner)
        return np.hstack([np.clip(centers, 0, far_corner) - sizes / 2, sizes]), shown
