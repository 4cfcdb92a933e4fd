"""Finding and checking SAM 2.1's two files."""

import hashlib
import json
from pathlib import Path

from gatrack._extras import require
from gatrack.errors import ModelFileError
from gatrack_model.formats import hub

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def fetch(model: str) -> Path:
    """The folder of a hub model. The network is used only if the hub's cache lacks it."""
    _require_libraries()
    try:
        # The small file comes first, so that a wrong name does not cost a large download.
        _check_config(config := hub.download(model, CONFIG), model)
        return hub.download(model, WEIGHTS, beside=config).parent
    except ModelFileError:
        raise
    except Exception as error:
        repository, revision = hub.located(model)
        raise ModelFileError(
            f"cannot download {model} ({type(error).__name__}), and it is not a local path. "
            f"Download {CONFIG} and {WEIGHTS} from "
            f"https://huggingface.co/{repository}/tree/{revision or 'main'} "
            "into a folder, and give that folder as --model"
        ) from error


def check(folder: Path) -> str:
    """Returns the SHA-256 of the weights' file."""
    for name in CONFIG, WEIGHTS:
        if not (folder / name).is_file():
            raise ModelFileError(
                f"{folder} has no {name}; give a model's file, "
                f"or a folder with SAM 2.1's {CONFIG} and {WEIGHTS}"
            )
    _check_config(folder / CONFIG, str(folder))
    _require_libraries()
    with (folder / WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_config(path: Path, model: str) -> None:
    try:
        kind = json.loads(path.read_bytes())["model_type"]
    except (KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"the {CONFIG} of {model} is damaged, or names no model") from error
    if kind != "sam2_video":
        raise ModelFileError(f"{model} is a {kind!r} model; SAM 2.1 for video is 'sam2_video'")


def _require_libraries() -> None:
    for module in "torch", "transformers":
        require(module, "SAM 2.1", "accurate")
