"""What the network is trained to do: find the object, box it, and score that box's overlap."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gatrack_model.networks.fast.network import Candidates, FastNetwork, Nodes, Template
from gatrack_model.training.sampler import VIEWS, Batch


class Prediction(NamedTuple):
    candidates: Candidates
    box: Tensor
    logit: Tensor
    true_boxes: Tensor
    present: Tensor


def predict(network: FastNetwork, batch: Batch) -> Prediction:
    """Each object is searched for three times: with no recent view, and with each of two."""
    nodes = network.encode(batch.crops.flatten(0, 1))
    firsts = torch.arange(0, len(nodes.keys), VIEWS, device=nodes.keys.device)
    template = network.template(Nodes(*(part[::VIEWS] for part in nodes)), batch.boxes[:, 0])
    template = Template(*(torch.cat([part] * 3) for part in template))
    searched = torch.cat([firsts + 2, firsts + 2, firsts + 1])
    recalled = torch.cat([firsts, firsts + 1, firsts + 2 * batch.memorable])
    searches = Nodes(*(part.index_select(0, searched) for part in nodes))
    believed = batch.believed.flatten(0, 1)[recalled]
    recent = network.recent(nodes.keys.index_select(0, recalled), believed)
    candidates = network.locate(searches, template, recent)
    return Prediction(
        candidates,
        *network.sharpen(searches, template, candidates, candidates.logits),
        batch.boxes.flatten(0, 1)[searched],
        batch.present.flatten()[searched],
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
    """The loss, and the mean IoU before and after the corner stage where there is an object."""
    (logits, boxes, _), final_box, final_logit, truth, present = prediction
    truth = truth[:, None]
    objects = present.sum().clamp(min=1)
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
    final_iou, final_generalised = overlaps(final_box, truth[:, 0])
    # The corners of a box on something else are out of the stage's sight.
    on_target = present & (chosen > 0.3)
    corners = ((1 - final_generalised) * on_target).sum() / on_target.sum().clamp(min=1)
    final_iou = final_iou.detach() * present
    score = functional.binary_cross_entropy_with_logits(final_logit[:, 0], final_iou)

    loss = 1.5 * focal + 0.3 * position + 2.5 * box + 2 * corners + score
    return loss, torch.stack([chosen * present, final_iou]).sum(1) / objects
