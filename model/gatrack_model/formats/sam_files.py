"""Finding and checking SAM 2.1's two files."""

import hashlib
import json
from pathlib import Path

from gatrack._extras import require
from gatrack.errors import ModelFileError

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def fetch(repository: str) -> Path:
    """The folder of a hub model. The network is used only if the hub's cache lacks it."""
    _require_libraries()
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = [try_to_load_from_cache(repository, name) for name in (CONFIG, WEIGHTS)]
        if isinstance(cached[0], str) and isinstance(cached[1], str):
            return Path(cached[1]).parent
        # The small file comes first, so that a wrong name does not cost a large download.
        _check_config(Path(hf_hub_download(repository, CONFIG)), repository)
        return Path(hf_hub_download(repository, WEIGHTS)).parent
    except ModelFileError:
        raise
    except Exception as error:
        raise ModelFileError(
            f"cannot download {repository} ({type(error).__name__}), and it is not a local path. "
            f"Download {CONFIG} and {WEIGHTS} from https://huggingface.co/{repository}/tree/main "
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
