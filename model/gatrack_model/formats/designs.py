"""What a model file says of its network: the family, and the options of the papers' ablations."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args


@dataclass(frozen=True)
class _Design:
    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) not in (choices := get_args(field.type)):
                raise ValueError(f"{field.name} is {value!r}, not one of {', '.join(choices)}")


@dataclass(frozen=True)
class _Matching(_Design):
    template_area: Literal["target", "fixed"] = "target"
    matching: Literal["attention", "correlation"] = "attention"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matching == "correlation" and self.template_area != "fixed":
            raise ValueError('correlation has a kernel of one size: set template_area = "fixed"')


@dataclass(frozen=True)
class FastDesign(_Matching):
    family: Literal["fast"] = "fast"


@dataclass(frozen=True)
class SiamGatDesign(_Matching):
    family: Literal["siamgat"] = "siamgat"
    backbone: Literal["inception", "alexnet"] = "inception"
    preset: Literal["otb", "uav123", "got10k", "lasot"] = "got10k"


@dataclass(frozen=True)
class CgacdDesign(_Design):
    family: Literal["cgacd"] = "cgacd"
    second_stage: Literal["corners", "regression", "none"] = "corners"
    attention: Literal["both", "spatial", "channel", "none"] = "both"


Design = FastDesign | SiamGatDesign | CgacdDesign
FAMILIES: dict[str, type[Design]] = {kind.family: kind for kind in get_args(Design)}
PRESETS: tuple[str, ...] = get_args(SiamGatDesign.__annotations__["preset"])
CROP_SIZES = {"fast": 128, "accurate": 320, "siamgat": 287, "cgacd": 255}
"""The side of the crops that each family is served."""


def parse_design(config: dict[str, Any]) -> Design:
    """Raises ValueError, with the cause."""
    if (family := config.get("family", "fast")) not in tuple(FAMILIES):
        raise ValueError(f"family is {family!r}, not one of {', '.join(FAMILIES)}")
    known = [field.name for field in fields(FAMILIES[family])]
    if unknown := config.keys() - known:
        raise ValueError(f"{family} has no option {min(unknown)!r}, only {', '.join(known)}")
    return FAMILIES[family](**config)
