"""A training recipe, read from TOML. Relative paths start at the working directory."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from gatrack.errors import ConfigurationError
from gatrack_model.formats.designs import CgacdDesign, FastDesign, SiamGatDesign, parse_design

Share = Annotated[float, Field(ge=0, le=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class StillsSource(_Table):
    """Photos with COCO-format labels. Each share is relative to the sum of all shares."""

    annotations: Path
    images: Path
    share: NonNegativeFloat = 1
    """Objects shown in their own photo."""
    paste_share: NonNegativeFloat = 0
    """Objects cut out along their polygons and pasted on other pictures."""
    head_share: NonNegativeFloat = 0
    """The heads of the category "person", as found in its polygons."""


class SequencesSource(_Table):
    folder: Path
    format: Literal["folders", "imagenet-vid", "imagenet-det", "crops", "outlines"] = "folders"
    annotations: Path | None = None
    """For the formats whose labels lie apart from their pictures."""
    names: Path | None = None
    """A text file of the sequences to use."""
    frame_range: NonNegativeInt = 100
    """How far apart the frames of a paper's pair may be."""
    share: NonNegativeFloat = 1
    paste_share: NonNegativeFloat = 0
    head_share: NonNegativeFloat = 0
    exclude: tuple[str, ...] = ()
    """Sequences kept out of training, which `train --score-every` scores."""

    @model_validator(mode="after")
    def _fits_its_format(self) -> Self:
        if (self.annotations is None) != (self.format == "folders"):
            raise ValueError('give annotations with every format but "folders", and only then')
        if not self.share + self.paste_share + self.head_share:
            raise ValueError("give a share above 0")
        if self.names and self.format != "folders":
            raise ValueError('names goes with the format "folders" only')
        if self.exclude and self.format not in ("folders", "outlines"):
            raise ValueError('exclude goes with the formats "folders" and "outlines" only')
        if (self.paste_share or self.head_share) and self.format != "outlines":
            raise ValueError(
                'paste_share and head_share need polygons, which only the format "outlines" has'
            )
        return self


class _Recipe(_Table):
    steps: PositiveInt
    seed: NonNegativeInt = 0
    start_from: str = ""
    """A model file or checkpoint, or "fast", to go on training in place of `backbone`."""
    bfloat16: bool = False
    """About twice as fast on hardware that has it, and far slower elsewhere."""
    stills: tuple[StillsSource, ...] = ()
    sequences: tuple[SequencesSource, ...] = ()

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        shares = (s.share + s.paste_share + s.head_share for s in self.stills)
        if not self.sequences and not any(shares):
            raise ValueError("give at least one [[stills]] or [[sequences]] table with a share")
        return self


class FastRecipe(_Recipe):
    network: FastDesign = FastDesign()
    objects_per_step: PositiveInt = 8
    learning_rate: PositiveFloat = 3e-3
    backbone_learning_rate: NonNegativeFloat = 2e-4
    frozen_blocks: int = Field(7, ge=0, le=11)
    """Of the backbone's 12. On a CPU, the seventh's gradient alone costs a fifth of a step."""
    weight_decay: NonNegativeFloat = 0.05
    backbone: str = "timm/mobilenetv3_large_100.ra_in1k"
    """A Hugging Face name or a file; empty for random weights."""
    resident_sightings: PositiveInt = 4000
    """How many boxes have their pictures on the device at once, at up to 1.2 MB each."""
    compile: bool = False
    """Faster steps, after some minutes with a C++ compiler."""


class PaperRecipe(_Recipe):
    """The defaults here are SiamGAT's."""

    objects_per_step: PositiveInt = 76
    learning_rate: PositiveFloat = 1e-2
    last_learning_rate: PositiveFloat = 5e-4
    backbone_learning_rate: NonNegativeFloat = 1e-3
    weight_decay: NonNegativeFloat = 1e-4
    backbone: str = "timm/inception_v3.tv_in1k"
    unrelated_share: Share = 0.2
    grey_share: Share = 0

    @model_validator(mode="after")
    def _pastes_nothing(self) -> Self:
        tables: list[StillsSource | SequencesSource] = [*self.stills, *self.sequences]
        if any(table.paste_share or table.head_share for table in tables):
            raise ValueError("paste_share and head_share are for the family fast only")
        return self


class SiamGatRecipe(PaperRecipe):
    network: SiamGatDesign


class CgacdRecipe(PaperRecipe):
    network: CgacdDesign
    objects_per_step: PositiveInt = 64
    learning_rate: PositiveFloat = 1e-3
    last_learning_rate: PositiveFloat = 1e-4
    backbone_learning_rate: NonNegativeFloat = 1e-4
    weight_decay: NonNegativeFloat = 5e-4
    backbone: str = "timm/resnet50.tv_in1k"
    grey_share: Share = 0.25
    roi_shift_px: NonNegativeFloat = 8


Recipe = FastRecipe | SiamGatRecipe | CgacdRecipe
_RECIPES: dict[str, type[Recipe]] = {
    "fast": FastRecipe,
    "siamgat": SiamGatRecipe,
    "cgacd": CgacdRecipe,
}


def parse_recipe(table: dict[str, Any]) -> Recipe:
    if not isinstance(options := table.get("network", {}), dict):
        raise ValueError('network must be a table: [network], and below it family = "siamgat"')
    design = parse_design(options)
    if isinstance(design, SiamGatDesign) and table.get("start_from") and "preset" not in options:
        raise ValueError("with start_from, give the preset of that model under [network]")
    return _RECIPES[design.family].model_validate(table | {"network": design})


def read_recipe(path: Path) -> Recipe:
    try:
        return parse_recipe(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, e['loc']))}: {e['msg']}".lstrip(": ") for e in error.errors()
        )
        raise ConfigurationError(f"recipe {path}: {'; '.join(faults)}") from error
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"cannot read the recipe {path}: {error}") from error
