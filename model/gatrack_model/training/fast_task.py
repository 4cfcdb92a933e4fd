"""How `fast` is trained."""

from pathlib import Path

import torch
from torch import Tensor

from gatrack_model.networks.fast.ablations import build_fast
from gatrack_model.networks.fast.backbone import FIRST_STRIDE_16_STAGE
from gatrack_model.networks.fast.network import FastNetwork
from gatrack_model.training.distributed import World
from gatrack_model.training.objective import loss_and_overlap, predict
from gatrack_model.training.pretrained import load_imagenet, standardise_features
from gatrack_model.training.recipe import FastRecipe
from gatrack_model.training.sampler import Batch, Batches
from gatrack_model.training.task import TrainingTask


class FastTask(TrainingTask):
    max_gradient = 5.0
    figure_names = ("IoU", "with corners")
    network: FastNetwork

    def __init__(self, recipe: FastRecipe, cache: Path, world: World) -> None:
        super().__init__()
        self._recipe = recipe
        self.network = build_fast(recipe.network)
        self.batches = Batches(recipe, cache, world)
        self.fingerprint = self.batches.fingerprint

    def initialise(self, device: torch.device) -> None:
        if self._recipe.backbone:
            load_imagenet(self.network.backbone, self._recipe.backbone)
        crops = torch.cat([self.batches[step].crops[:, 0] for step in range(8)])
        standardise_features(self.network, crops.to(device))

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Muon for the head's inner matrices, AdamW for everything else that learns."""
        network, recipe = self.network, self._recipe
        network.backbone.requires_grad_(False)
        tuned = network.backbone.stages[FIRST_STRIDE_16_STAGE:]
        tuned.requires_grad_(recipe.backbone_learning_rate > 0)
        # On a CPU, the gradient of this one strided block costs a fifth of the whole step.
        tuned.get_submodule("0.0").requires_grad_(False)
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

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with torch.autocast(batch.crops.device.type, torch.bfloat16, self._recipe.bfloat16):
            prediction = predict(self.network, batch)
        return loss_and_overlap(prediction, self.network.positions)
