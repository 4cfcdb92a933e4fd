"""OTB, whose folders differ from plain ones only by their names and a few oddities."""

import re
from pathlib import Path

import numpy as np

from gatrack.video import list_images
from gatrack_model.datasets.sequence import Labels, Sequence
from gatrack_model.formats.ground_truth import read_rows, to_boxes

_VIDEOS = re.compile(
    "Basketball|Biker|Bird[12]|Blur(Body|Car[1-4]|Face|Owl)|Board|Bolt2?|Box|Boy"
    "|Car([124]|24|Dark|Scale)|ClifBar|Coke|Couple|Coupon|Crossing|Crowds|Dancer2?|David[23]?"
    "|Deer|Diving|Dog1?|Doll|DragonBaby|Dudek|FaceOcc[12]|Fish|FleetFace|Football1?"
    "|Freeman[134]|Girl2?|Gym|Human[2-9]|Human4-2|Ironman|Jogging-[12]|Jump|Jumping|KiteSurf"
    "|Lemming|Liquor|Man|Matrix|Mhyang|MotorRolling|MountainBike|Panda|RedTeam|Rubik|Shaking"
    "|Singer[12]|Skater2?|Skating1|Skating2-[12]|Skiing|Soccer|Subway|Surfer|Suv|Sylvester"
    "|Tiger[12]|Toy|Trans|Trellis|Twinnings|Vase|Walking2?|Woman"
)
# The downloads have more images than these.
_LABELLED = {
    "David": range(300, 771),
    "Diving": range(1, 216),
    "Football1": range(1, 75),
    "Freeman3": range(1, 461),
    "Freeman4": range(1, 284),
}


def is_otb(name: str, footage: Path) -> bool:
    return footage.name == "img" and _VIDEOS.fullmatch(name) is not None


def read_otb(name: str, footage: Path, truth: Path) -> Sequence:
    rows, numbers = read_rows(truth), _LABELLED.get(name)
    if numbers and not len(numbers) == len(rows) < len(list_images(footage)):
        numbers = None  # Someone has trimmed it already, or labelled it anew.
    labels = Labels(rows, np.zeros(len(rows), bool))
    return Sequence(name, footage, to_boxes(rows), "otb", labels, image_numbers=numbers)


def toolkit_name(name: str) -> str:
    """What the got10k toolkit calls a sequence of a video with two ground-truth files."""
    if not _VIDEOS.fullmatch(name):
        return name
    return "Human4" if name == "Human4-2" else name.replace("-", ".")
