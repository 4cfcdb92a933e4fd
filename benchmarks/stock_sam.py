"""`accurate` beside the library's whole-frame SAM 2.1, both in process.

Both use the same weights, precision and single thread, and take turns frame by frame.
"""

import time
from itertools import islice
from pathlib import Path
from statistics import fmean

import click
import cv2
import numpy as np
import torch
from transformers import Sam2VideoInferenceSession, Sam2VideoModel

import gatrack
from gatrack_cli.commands.evaluate import SessionTracker
from gatrack_model.catalog import ACCURATE_REPOSITORY
from gatrack_model.datasets import Sequence, find_sequences
from gatrack_model.evaluation.scores import score
from gatrack_model.formats.sam_files import fetch

SIDE = 1024


class StockTracker:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._model = Sam2VideoModel.from_pretrained(fetch(ACCURATE_REPOSITORY), dtype=dtype)

    def init(self, frame, box) -> None:
        self._session = session = Sam2VideoInferenceSession(dtype=self._dtype)
        corners = np.reshape(box.xyxy, (1, 1, 2, 2)) * SIDE / frame.shape[1::-1]
        clicks = {"point_coords": torch.tensor(corners), "point_labels": torch.tensor([[[2, 3]]])}
        session.add_point_inputs(session.obj_id_to_idx(1), 0, clicks)
        session.obj_with_new_inputs = [1]
        self.update(frame)

    def update(self, frame):
        rgb = cv2.resize(frame, (SIDE, SIDE))[..., ::-1] / np.float32(255)
        pixels = torch.tensor((rgb - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
        logits = self._model(self._session, frame=pixels.permute(2, 0, 1)).pred_masks[0, 0]
        mask = cv2.resize(logits.float().numpy(), frame.shape[1::-1]) > 0
        return gatrack.RunLengths.encode(mask).box


@click.command()
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--frames", default=25, show_default=True, help="From the start of each sequence.")
@click.option("--bfloat16/--float32", default=True, show_default=True)
def main(folders: tuple[Path, ...], frames: int, bfloat16: bool) -> None:
    torch.set_num_threads(1)
    stock = StockTracker(torch.bfloat16 if bfloat16 else torch.float32)
    seconds, scores = {"accurate": [], "stock": []}, {"accurate": [], "stock": []}
    with gatrack.LocalClient("accurate", "cpu", threads=1, half_precision=bfloat16) as client:
        for [whole] in map(find_sequences, folders):
            sequence = Sequence(whole.name, whole.footage, whole.boxes[:frames])
            first, *rest = islice(whole.frames(), frames)
            with SessionTracker(client) as ours:
                trackers = {"accurate": ours, "stock": stock}
                boxes = {name: [sequence.boxes[0]] for name in trackers}
                for tracker in trackers.values():
                    tracker.init(first, sequence.boxes[0])
                for frame in rest:
                    for name, tracker in trackers.items():
                        began = time.perf_counter()
                        boxes[name].append(tracker.update(frame))
                        seconds[name].append(time.perf_counter() - began)
            for name in trackers:
                scores[name].append(score(sequence, boxes[name]).success_auc)
    for name, aucs in scores.items():
        each = " ".join(f"{auc:.3f}" for auc in aucs)
        print(f"{name:8}  {fmean(seconds[name]):6.3f} s a frame  AUC {fmean(aucs):.3f} ({each})")
    print(f"ratio     {fmean(seconds['stock']) / fmean(seconds['accurate']):6.1f}")


if __name__ == "__main__":
    main()
