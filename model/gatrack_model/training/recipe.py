"""A training recipe, read from TOML. Relative paths start at the working directory."""

import tomllib
from pathlib import Path
from typing import Self

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from gatrack.errors import ConfigurationError


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class StillsSource(_Table):
    """Photos with COCO-format labels. Each share is relative to the sum of all shares."""

    annotations: Path
    images: Path
    share: NonNegativeFloat = 1
    """Objects shown in their own photo."""
    paste_share: NonNegativeFloat = 0
    """Objects cut out along their polygons and pasted on other pictures."""


class SequencesSource(_Table):
    folder: Path
    share: PositiveFloat = 1
    exclude: tuple[str, ...] = ()
    """Sequences kept out of training, for choosing tracking parameters."""


class Recipe(_Table):
    steps: PositiveInt
    seed: NonNegativeInt = 0
    objects_per_step: PositiveInt = 8
    learning_rate: PositiveFloat = 3e-3
    backbone_learning_rate: NonNegativeFloat = 2e-4
    """For the stride-16 stages. The earlier ones stay frozen."""
    weight_decay: NonNegativeFloat = 0.05
    backbone: str = "timm/mobilenetv3_large_100.ra_in1k"
    """A Hugging Face name or a safetensors file; empty for random weights."""
    start_from: str = ""
    """A model file, or "fast", to go on training in place of `backbone`."""
    bfloat16: bool = False
    """About twice as fast on hardware that has it, and far slower elsewhere."""
    stills: tuple[StillsSource, ...] = ()
    sequences: tuple[SequencesSource, ...] = ()

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.sequences and not any(s.share + s.paste_share for s in self.stills):
            raise ValueError("give at least one [[stills]] or [[sequences]] table with a share")
        return self


def read_recipe(path: Path) -> Recipe:
    try:
        return Recipe.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, e['loc']))}: {e['msg']}".lstrip(": ") for e in error.errors()
        )
        raise ConfigurationError(f"recipe {path}: {'; '.join(faults)}") from error
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"cannot read the recipe {path}: {error}") from error
