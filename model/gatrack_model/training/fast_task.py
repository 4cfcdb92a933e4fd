"""How `fast` is trained."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gatrack_model.networks.fast.ablations import build_fast
from gatrack_model.networks.fast.network import FastNetwork
from gatrack_model.training import rollout
from gatrack_model.training.clips import FRAMES, ClipBatches, Clips
from gatrack_model.training.distributed import World
from gatrack_model.training.objective import FIGURES
from gatrack_model.training.pretrained import load_imagenet, standardise_features
from gatrack_model.training.recipe import FastRecipe
from gatrack_model.training.repertoire import read_sources
from gatrack_model.training.rollout import Belief, Sight, frame_of
from gatrack_model.training.stock import Stock
from gatrack_model.training.task import TrainingTask, to_device
from gatrack_model.training.tracks import fingerprint


class FastTask(TrainingTask):
    max_gradient = 5.0
    figure_names = FIGURES
    network: FastNetwork
    batches: ClipBatches

    def __init__(self, recipe: FastRecipe, cache: Path, world: World) -> None:
        super().__init__()
        self._recipe = recipe
        self.network = build_fast(recipe.network)
        sources = read_sources(recipe, cache)
        self.batches = ClipBatches(recipe, sources, world)
        self.fingerprint = sum(fingerprint(source.subjects) for source in sources)
        self._stocks: dict[int, Stock] = {}
        compiled: Callable[..., Any] = partial(
            torch.compile, dynamic=False, disable=not recipe.compile
        )
        self._look, self._mark, self._search = map(
            compiled, (rollout.look, rollout.mark, rollout.search)
        )

    def initialise(self, device: torch.device) -> None:
        if self._recipe.backbone:
            load_imagenet(self.network.backbone, self._recipe.backbone)
        marks = (self._marks(to_device(self.batches[step], device)) for step in range(8))
        standardise_features(self.network, torch.cat([sight.view.crops for sight in marks]))

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Muon for the head's inner matrices, AdamW for everything else that learns."""
        network, recipe = self.network, self._recipe
        network.backbone.requires_grad_(False)
        blocks = [block for stage in network.backbone.stages for block in stage.children()]
        tuned = nn.ModuleList(blocks[recipe.frozen_blocks :])
        tuned.requires_grad_(recipe.backbone_learning_rate > 0)
        head = [p for name, p in network.named_parameters() if not name.startswith("backbone.")]
        matrices = [p for p in head if p.ndim == 2 and min(p.shape) >= 32]
        others = [p for p in head if p.ndim != 2 or min(p.shape) < 32]
        rate = recipe.learning_rate
        groups = [
            {"params": others, "lr": rate},
            {"params": list(tuned.parameters()), "lr": recipe.backbone_learning_rate},
        ]
        return [
            torch.optim.Muon(matrices, rate, recipe.weight_decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True),
        ]

    def schedule(self, done: float) -> float:
        """Warm up over the first 2%, hold, then fall to zero over the last 70%."""
        return min(done / 0.02, 1, (1 - done) / 0.7)

    def forward(self, clips: Clips) -> tuple[Tensor, Tensor]:
        network, stock, counts = self.network, self._stock(clips), []
        with torch.autocast(stock.texels.device.type, torch.bfloat16, self._recipe.bfloat16):
            sight = self._marks(clips)
            belief, (template, recent, losses) = sight.belief, self._mark(network, sight)
            for frame in range(1, FRAMES):
                scene, script = frame_of(clips.scene, frame), frame_of(clips.script, frame)
                sight = self._look(stock, scene, script, belief)
                recent, belief, loss, count = self._search(network, template, recent, sight, script)
                losses = losses + loss
                counts.append(count)
        readable = stock.readable[clips.scene.sightings] | (clips.scene.opacity == 0)
        parts, wholes = torch.cat(counts).sum(0).T
        return (losses * readable.all(2).all(0)).mean() / (FRAMES - 1), parts / wholes

    def _marks(self, clips: Clips) -> Sight:
        scene, script = frame_of(clips.scene, 0), frame_of(clips.script, 0)
        script = script._replace(shake=0 * script.shake, widening=torch.ones_like(script.widening))
        belief = Belief(*map(torch.clone, Belief.cued_by(script)))
        sight: Sight = self._look(self._stock(clips), scene, script, belief)
        return sight

    def _stock(self, clips: Clips) -> Stock:
        if (round := int(clips.round)) not in self._stocks:
            self._stocks.clear()  # Two would not fit.
            sightings = self.batches.repertoire(round).sightings
            self._stocks[round] = Stock.load(sightings, clips.round.device)
        return self._stocks[round]
