"""The training loop of every family. It saves checkpoints, and resumes from one exactly."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from tqdm import tqdm

import gatrack
from gatrack.errors import ConfigurationError
from gatrack_model.catalog import open_for_training
from gatrack_model.formats.files import remove_drafts, replacing
from gatrack_model.formats.model_file import write_model_file
from gatrack_model.networks.building import load_weights, weights_of
from gatrack_model.training.distributed import SINGLE_PROCESS, World
from gatrack_model.training.fast_task import FastTask
from gatrack_model.training.recipe import CgacdRecipe, FastRecipe, Recipe, parse_recipe
from gatrack_model.training.task import TrainingTask, to_device

logger = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 20


class Trainer:
    def __init__(
        self, recipe: Recipe, folder: Path, device: torch.device, world: World = SINGLE_PROCESS
    ) -> None:
        if recipe.objects_per_step < world.size:
            raise ConfigurationError(
                f"objects_per_step is {recipe.objects_per_step}, too few for {world.size} processes"
            )
        self.step = self._skipped = 0
        self._recipe = recipe
        self._device = device
        self._world = world
        self._checkpoint = folder / "checkpoint.pt"
        start = None
        if world.is_main and recipe.start_from and not self._checkpoint.exists():
            start = open_for_training(recipe.start_from, recipe.network)
        torch.manual_seed(recipe.seed)
        self.task = _build_task(recipe, folder / "frames", world)
        self.network = self.task.network
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._optimisers = self.task.optimisers()
        if state := world.broadcast(self._read_checkpoint() if world.is_main else None):
            self.step = state["step"]
            logger.info("%s has done %d of %d steps", self._checkpoint, self.step, recipe.steps)
            self.network.load_state_dict(state["network"])
            for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(saved)
        elif start:
            load_weights(self.network, start)
        elif world.is_main:
            self.task.initialise(device)
        self._forward: nn.Module = self.task
        if world.size > 1:
            # This sends rank 0's weights to the others. Frozen layers count as unused.
            self._forward = DistributedDataParallel(self.task, find_unused_parameters=True)
        folder.mkdir(parents=True, exist_ok=True)
        if world.is_main:
            remove_drafts(self._checkpoint)

    def run(
        self,
        workers: int = 0,
        until_step: int | None = None,
        save_every_s: float = 60,
        deadline_s: float | None = None,
        score: Callable[[], None] = lambda: None,
        score_every: int | None = None,
    ) -> None:
        """Train to the recipe's end, to `until_step`, or until `time.monotonic` is `deadline_s`.

        `workers` processes draw the batches. With `score_every`, it calls `score` before every so
        many steps, and at the end.
        """
        total, names = self._recipe.steps, ("loss", *self.task.figure_names)
        steps = range(self.step, min(until_step or total, total))
        loader = DataLoader(self.task.batches, None, sampler=steps, num_workers=workers)
        cv2.setNumThreads(0)  # Crops are too small to gain from threads.
        saved_at = time.monotonic()
        recent = torch.zeros(len(names), device=self._device)
        quiet = not self._world.is_main
        with tqdm(total=total, initial=self.step, unit="step", mininterval=2, disable=quiet) as bar:
            for count, drawn in enumerate(loader, 1):
                if score_every and not self.step % score_every:
                    score()
                figures = self._descend(to_device(drawn, self._device))
                recent.lerp_(figures.where(figures.isfinite(), recent), max(1 / count, 0.01))
                shown = map("{} {:.3f}".format, names, recent.tolist())
                bar.set_postfix_str(", ".join(shown), refresh=False)
                bar.update()
                if time.monotonic() - saved_at >= save_every_s:
                    self._save()
                    saved_at = time.monotonic()
                # Rank 0's clock decides, or one would wait for another that has stopped.
                if deadline_s and self._world.broadcast(time.monotonic() >= deadline_s):
                    break
        self._save()
        if score_every:
            score()

    def write_model(self) -> Path:
        provenance = {
            "recipe": self._recipe.model_dump(mode="json"),
            "steps_done": self.step,
            "processes": self._world.size,
            "gatrack": gatrack.__version__,
            "torch": torch.__version__,
        }
        path = self._checkpoint.with_name("model.safetensors")
        write_model_file(path, self._recipe.network, weights_of(self.network), provenance)
        return path

    def _descend(self, batch: Any) -> torch.Tensor:
        factor = self.task.schedule((self.step + 0.5) / self._recipe.steps)
        self.network.zero_grad()
        statistics = [buffer.clone() for buffer in self.network.buffers()]
        loss, figures = self._forward(batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), self.task.max_gradient)
        if norm.isfinite():
            self._skipped = 0
            for optimiser in self._optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = group.setdefault("peak_lr", group["lr"]) * factor
                optimiser.step()
        else:
            self._skip(statistics)
        self.step += 1
        return torch.cat([loss[None], figures]).detach()

    def _skip(self, statistics: list[torch.Tensor]) -> None:
        """Stopping would not help, as a resumed run draws the same batch."""
        self._skipped += 1
        if self._skipped > _MOST_SKIPPED_IN_A_ROW:
            raise ConfigurationError("the run has diverged; start anew with a lower learning_rate")
        logger.warning("step %d is skipped, as its gradient is not finite", self.step + 1)
        for buffer, before in zip(self.network.buffers(), statistics, strict=True):
            buffer.copy_(before)

    def _save(self) -> None:
        if not self._world.is_main:
            return
        state = {
            "recipe": self._recipe.model_dump(mode="json"),
            "data": self.task.fingerprint,
            "step": self.step,
            "network": self.network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
        }
        with replacing(self._checkpoint) as draft, draft.open("wb") as file:
            torch.save(state, file)

    def _read_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self._checkpoint, "cpu", weights_only=True)
            # Parsed again, so that keys which a later release added take their defaults.
            earlier = dict(parse_recipe(state["recipe"]))
        except Exception as error:
            raise ConfigurationError(
                f"{self._checkpoint} is damaged; delete it to train from the start"
            ) from error
        if changed := [key for key, value in self._recipe if earlier.get(key) != value]:
            raise ConfigurationError(
                f"{self._checkpoint} comes from a recipe that differs in {', '.join(changed)}; "
                "choose another --output folder"
            )
        if state.get("data", self.task.fingerprint) != self.task.fingerprint:
            raise ConfigurationError(
                f"the footage or its labels have changed since {self._checkpoint} was saved; "
                "choose another --output folder"
            )
        trained = [optimiser.state_dict() for optimiser in self._optimisers]
        is_same = state["network"].keys() == self.network.state_dict().keys()
        if not is_same or _group_sizes(state["optimisers"]) != _group_sizes(trained):
            raise ConfigurationError(
                f"{self._checkpoint} holds the network of another release; finish the run with "
                "that release, and give its model.safetensors as start_from to train it further"
            )
        return state


def _group_sizes(optimisers: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for each in optimisers for group in each["param_groups"]]


def _build_task(recipe: Recipe, cache: Path, world: World) -> TrainingTask:
    if isinstance(recipe, FastRecipe):
        return FastTask(recipe, cache, world)
    from gatrack_model.training.paper_tasks import CgacdTask, SiamGatTask  # torchvision

    if isinstance(recipe, CgacdRecipe):
        return CgacdTask(recipe, cache, world)
    return SiamGatTask(recipe, cache, world)
