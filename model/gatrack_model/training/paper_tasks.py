"""How SiamGAT and CGACD are trained: their labels, losses and schedules."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatrack_model.networks.published import cgacd, siamgat
from gatrack_model.networks.published.model import PaperNetwork, at_peak, cell_positions
from gatrack_model.training.distributed import World
from gatrack_model.training.objective import overlaps
from gatrack_model.training.pairs import PairBatches, Pairs
from gatrack_model.training.pretrained import load_resnet, load_same_names
from gatrack_model.training.recipe import CgacdRecipe, PaperRecipe, SiamGatRecipe
from gatrack_model.training.task import TrainingTask

# Whatever its length, a run is divided as the papers' are.
EPOCHS, WARM_UP_EPOCHS, FROZEN_EPOCHS = 20, 5, 10
_ROIS_PER_PAIR = 4
_ROI_SCALE_JITTER = 0.1


class PaperTask(TrainingTask):
    max_gradient = 10.0
    unfrozen_layers: ClassVar[tuple[str, ...]]
    """How the names begin, of the backbone's layers that learn in the second half."""
    network: PaperNetwork

    def __init__(
        self, network: PaperNetwork, recipe: PaperRecipe, cache: Path, world: World
    ) -> None:
        super().__init__()
        self._recipe = recipe
        self._epoch = 0
        self.network = network
        self.batches = PairBatches(recipe, network.crop_size, cache, world)
        self.fingerprint = self.batches.fingerprint

    def optimisers(self) -> list[torch.optim.Optimizer]:
        recipe = self._recipe
        self._freeze(early=False)
        tuned = [p for layer in self._layers(unfrozen=True) for p in layer.parameters()]
        head = [p for p in self.parameters() if p.requires_grad and all(p is not t for t in tuned)]
        groups: list[dict[str, Any]] = [
            {"params": head},
            {"params": tuned, "lr": recipe.backbone_learning_rate},
        ]
        return [
            torch.optim.SGD(groups, recipe.learning_rate, 0.9, weight_decay=recipe.weight_decay)
        ]

    def schedule(self, done: float) -> float:
        """Geometric steps from half the peak up to it, and from there down to the last rate."""
        self._epoch = epoch = int(done * EPOCHS)
        self._freeze(early=epoch < FROZEN_EPOCHS)
        if epoch < WARM_UP_EPOCHS:
            return float(0.5 ** (1 - epoch / WARM_UP_EPOCHS))
        decayed = (epoch - WARM_UP_EPOCHS) / (EPOCHS - WARM_UP_EPOCHS - 1)
        return float((self._recipe.last_learning_rate / self._recipe.learning_rate) ** decayed)

    def forward(self, batch: Pairs) -> tuple[Tensor, Tensor]:
        with torch.autocast(batch.boxes.device.type, torch.bfloat16, self._recipe.bfloat16):
            return self.loss(batch)

    @abstractmethod
    def loss(self, batch: Pairs) -> tuple[Tensor, Tensor]: ...

    def _layers(self, unfrozen: bool) -> list[nn.Module]:
        """The pretrained layers that do, or never do, come to learn."""
        tuned = self.unfrozen_layers if self._recipe.backbone_learning_rate else ()
        layers = self.network.backbone.named_children()
        return [m for n, m in layers if n != "channel_reduce" and n.startswith(tuned) == unfrozen]

    def _freeze(self, early: bool) -> None:
        for unfrozen in False, True:
            for layer in self._layers(unfrozen):
                learning = unfrozen and not early
                layer.requires_grad_(learning).train(learning)


class SiamGatTask(PaperTask):
    figure_names = ("IoU",)
    unfrozen_layers = ("Mixed_", "features")
    network: siamgat.SiamGat

    def __init__(self, recipe: SiamGatRecipe, cache: Path, world: World) -> None:
        super().__init__(siamgat.SiamGat(recipe.network), recipe, cache, world)

    def initialise(self, device: torch.device) -> None:
        if self._recipe.backbone:
            load_same_names(self.network.backbone, self._recipe.backbone)

    def loss(self, batch: Pairs) -> tuple[Tensor, Tensor]:
        template = self.network.template(batch.templates, batch.template_boxes)
        classes, distances, centerness = self.network.maps(batch.searches, template)
        cells = cell_positions(siamgat.FIRST_CELL_PX, distances.device)
        truth, remoteness = true_distances(cells, batch)
        logits = classes[:, 1] - classes[:, 0]
        classification = balanced_entropy(logits, remoteness < 0.5, remoteness >= 0.8)

        inside = remoteness < 1
        found, true = (part.permute(0, 2, 3, 1)[inside] for part in (distances, truth))
        sides = true.view(-1, 2, 2)
        centrality = (sides.amin(1) / sides.amax(1)).prod(1).sqrt()
        entropy = functional.binary_cross_entropy_with_logits(
            centerness[:, 0][inside], centrality, reduction="none"
        )
        shared = _area(found.minimum(true))
        misfit = -torch.log((shared + 1) / (_area(found) + _area(true) - shared + 1))
        box = (centrality * misfit).sum() / centrality.sum().clamp(min=1e-6)

        boxes = torch.cat([cells - distances[:, :2], cells + distances[:, 2:]], 1)
        best = at_peak(boxes.detach(), logits.sigmoid() * centerness[:, 0].sigmoid())
        return classification + 3 * box + _mean(entropy), _mean_iou(best, batch)[None]


class CgacdTask(PaperTask):
    figure_names = ("IoU", "with corners")
    unfrozen_layers = ("layer2", "layer3")
    network: cgacd.Cgacd

    def __init__(self, recipe: CgacdRecipe, cache: Path, world: World) -> None:
        super().__init__(cgacd.Cgacd(recipe.network), recipe, cache, world)
        self._roi_shift_px = recipe.roi_shift_px

    @torch.no_grad()
    def initialise(self, device: torch.device) -> None:
        if self._recipe.backbone:
            load_resnet(self.network.backbone, self._recipe.backbone)
        # Each output sums 6,400 products, which at the usual scale would swing far with each step.
        for name, weight in self.network.siamese.named_parameters():
            if "conv_" in name:
                weight.mul_(0.1)
        nn.init.dirac_(self.network.get_parameter("siamese.loc.adjust.weight")).mul_(0.1)
        self.network.get_parameter("siamese.loc.adjust.bias").fill_(0.5)

    def loss(self, batch: Pairs) -> tuple[Tensor, Tensor]:
        template = self.network.template(batch.templates, batch.template_boxes)
        features = self.network.features(batch.searches)
        logits, distances = self.network.coarse(features, template)
        truth, remoteness = true_distances(
            cell_positions(cgacd.FIRST_CELL_PX, logits.device), batch
        )
        positive = remoteness <= 0.3
        misfit = functional.smooth_l1_loss(
            distances, truth / cgacd.DISTANCE_UNIT_PX, reduction="none", beta=0.04
        )
        loss = balanced_entropy(logits, positive, remoteness > 0.4) + _mean(misfit.sum(1)[positive])
        boxes = cgacd.coarse_boxes(distances.detach())
        coarse_iou = corner_iou = _mean_iou(at_peak(boxes, logits), batch)

        # In the first epoch the coarse boxes are too rough to look for corners in.
        if self.network.refines and self._epoch and positive.any():
            pair, squares = self._rois(boxes, positive, batch.seeds)
            corners = self.network.corners(features[pair], template["pooled"][pair], squares)
            cell_px = (squares[:, 2:3] - squares[:, :1]) / cgacd.HEATMAP_CELLS
            true = (batch.boxes[pair] - squares[:, :2].repeat(1, 2)) / cell_px
            errors = corners - true.clamp(0, cgacd.HEATMAP_CELLS - 1)
            loss = loss + 0.25 * (errors.abs().mean() + errors.square().mean())
            corner_iou = _iou(corners.detach(), true).mean()
        return loss, torch.stack([coarse_iou, corner_iou])

    def _rois(self, boxes: Tensor, positive: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """Squares around the boxes of a few positive cells, half of them jittered, and whose."""
        dice = torch.Generator().manual_seed(int(seeds[0]))
        lots = (1 + torch.rand(positive.shape, generator=dice).to(boxes.device)) * positive
        drawn, cells = lots.flatten(1).topk(_ROIS_PER_PAIR)
        pair, place = drawn.nonzero().unbind(1)
        lows, highs = boxes.flatten(2)[pair, :, cells[pair, place]].chunk(2, 1)
        noise = 2 * torch.rand(len(pair), 5, generator=dice).to(boxes.device) - 1
        noise = noise * (noise[:, 4:] > 0)
        center = (lows + highs) / 2 + self._roi_shift_px * noise[:, :2]
        half = (highs - lows).clamp(min=4) / 2 * (1 + _ROI_SCALE_JITTER * noise[:, 2:4])
        return pair, cgacd.squares_around(torch.cat([center - half, center + half], 1))


def true_distances(cells: Tensor, batch: Pairs) -> tuple[Tensor, Tensor]:
    """From each cell to the box's sides; and how far out it is, where the box's edge is 1."""
    lows, highs = batch.boxes[..., None, None].chunk(2, 1)
    remoteness = ((2 * cells - lows - highs) / (highs - lows)).abs().amax(1)
    unrelated = ~batch.related[:, None, None]
    return torch.cat([cells - lows, highs - cells], 1), remoteness.masked_fill(unrelated, torch.inf)


def balanced_entropy(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    missed, mistaken = functional.softplus(-logits), functional.softplus(logits)
    return (_mean(missed[positive]) + _mean(mistaken[negative])) / 2


def _mean(values: Tensor) -> Tensor:
    """Zero if there are none, as in a batch of unrelated pairs."""
    return values.sum() / max(values.numel(), 1)


def _area(distances: Tensor) -> Tensor:
    return (distances[:, :2] + distances[:, 2:]).prod(1)


def _iou(*corners: Tensor) -> Tensor:
    lows_and_highs = (each.chunk(2, 1) for each in corners)
    return overlaps(*(torch.cat([(a + b) / 2, (b - a).relu()], 1) for a, b in lows_and_highs))[0]


def _mean_iou(boxes: Tensor, batch: Pairs) -> Tensor:
    return _mean(_iou(boxes, batch.boxes)[batch.related])
