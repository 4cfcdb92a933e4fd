"""OpenCV, for the few sources that need it. The SDK installs none, to spare the user's own."""

from typing import Any

from gatrack.errors import VideoError


def opencv_for(job: str) -> Any:
    try:
        import cv2
    except ModuleNotFoundError as error:
        raise VideoError(
            f'{job} needs OpenCV; run: pip install "gatrack[opencv]", or install your own build'
        ) from error
    return cv2
