"""Model-labels the outlines of Market-1501's people, as tracks of one person's photos.

    python scripts/label_people.py labels.jsonl IMAGES && xz labels.jsonl

A track is a few photos from one camera, as far apart in time as they come. They show what a short
video cannot: the same person from another side.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from label_videos import polygons

import gatrack
from gatrack.video import list_images, read_image

PHOTOS = 4
MARGIN = 32
MARK = gatrack.Box(MARGIN + 6, MARGIN + 1, 52, 126)


def outline(client: gatrack.LocalClient, photo: Path) -> list[list[int]] | None:
    """None unless the mask has the build of one whole person."""
    padded = cv2.copyMakeBorder(read_image(photo), *[MARGIN] * 4, cv2.BORDER_REPLICATE)
    with client.start_session(padded, MARK, masks=True) as session:
        mask = session.first_result.mask[MARGIN:-MARGIN, MARGIN:-MARGIN]
    return polygons(mask) if 0.18 < mask.mean() < 0.55 and mask.any(1).mean() > 0.7 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=argparse.FileType("a", bufsize=1))
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args()
    photos, people = list_images(arguments.images), defaultdict(lambda: defaultdict(list))
    for index, photo in enumerate(photos):
        people[photo.name[:4]][photo.name[5:7]].append(index)  # Named like 0002_c1s1_000451_03.
    client = gatrack.LocalClient(model="accurate", threads=1)
    for cameras in people.values():
        seen = max(cameras.values(), key=len)
        chosen = sorted(
            {seen[n] for n in np.linspace(0, len(seen) - 1, PHOTOS).round().astype(int)}
        )
        found = {index: each for index in chosen if (each := outline(client, photos[index]))}
        if len(found) > 1:
            objects = [{"category": "person", "outlines": list(found.values())}]
            line = {"video": str(arguments.images), "frames": list(found), "objects": objects}
            print(json.dumps(line), file=arguments.output)


if __name__ == "__main__":
    main()
