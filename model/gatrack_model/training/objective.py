"""What the network is trained to do: find the object, box it, and score that box's overlap."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gatrack_model.fast.network import FastNetwork, Nodes, Template
from gatrack_model.training.sampler import VIEWS, Batch


class Prediction(NamedTuple):
    logits: Tensor
    boxes: Tensor
    true_boxes: Tensor
    present: Tensor


def predict(network: FastNetwork, batch: Batch) -> Prediction:
    """Pair each object's views in three ways, so that every backbone pass teaches twice."""
    nodes = network.encode(batch.crops.flatten(0, 1))
    views = [Nodes(*(part[index::VIEWS] for part in nodes)) for index in range(VIEWS)]
    first, second = (network.template(views[i], batch.boxes[:, i]) for i in (0, 1))
    templates = Template(*map(torch.cat, zip(first, first, second, strict=True)))
    searched = (1, 2, 2)
    searches = Nodes(*map(torch.cat, zip(*(views[i] for i in searched), strict=True)))
    return Prediction(
        *network.locate(searches, templates),
        torch.cat([batch.boxes[:, i] for i in searched]),
        torch.cat([batch.present[:, i] for i in searched]),
    )


def overlaps(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of boxes given by centre and size."""
    lows = [box[..., :2] - box[..., 2:] / 2 for box in (boxes, others)]
    highs = [box[..., :2] + box[..., 2:] / 2 for box in (boxes, others)]
    shared = (torch.minimum(*highs) - torch.maximum(*lows)).clamp(min=0).prod(-1)
    hull = (torch.maximum(*highs) - torch.minimum(*lows)).prod(-1)
    union = boxes[..., 2:].prod(-1) + others[..., 2:].prod(-1) - shared
    return shared / union, shared / union - (hull - union) / hull


def loss_and_overlap(prediction: Prediction, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the mean IoU of the best-scoring box where the object is present."""
    logits, boxes, truth, present = prediction
    truth = truth[:, None]
    objects = present.sum()
    # A radius over half the stride gives even the thinnest object a node.
    distance = (positions - truth[..., :2]) / (truth[..., 2:] * 0.25).clamp(min=10)
    central = (distance.abs().amax(-1) <= 1) & present[:, None]
    weights = (-distance.square().sum(-1)).softmax(-1) * present[:, None]

    iou, generalised = overlaps(boxes, truth)
    quality = iou.detach() * central
    focal = functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    focal = (focal * (logits.sigmoid() - quality).square()).sum() / central.sum().clamp(min=1)
    position = -(weights * logits.log_softmax(-1)).sum() / objects
    box = (weights * (1 - generalised)).sum() / objects

    chosen = iou.detach().gather(1, logits.argmax(1, keepdim=True))[:, 0]
    return 1.5 * focal + 0.3 * position + 3 * box, (chosen * present).sum() / objects
