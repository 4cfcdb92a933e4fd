"""Files from the Hugging Face hub. Their owners can change them, so downloads name a commit."""

from pathlib import Path

REVISIONS = {
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "facebook/sam2.1-hiera-small": "ee5bba1d82bb8749febdf90f45e84b687142ba03",
    "facebook/sam2.1-hiera-base-plus": "b7320756a13354e7530a63935656d35b2f91a290",
    "facebook/sam2.1-hiera-large": "665f8e2ad61cf5f53d65644ff27c8ee525124610",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/inception_v3.tv_in1k": "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
}


def located(model: str) -> tuple[str, str | None]:
    """The repository and revision of OWNER/NAME or OWNER/NAME@REVISION."""
    repository, _, revision = model.partition("@")
    return repository, revision or REVISIONS.get(repository)


def download(model: str, file: str, beside: Path | None = None) -> Path:
    """One of the model's files, from the same commit as any that it is `beside`.

    The network is used only if the cache lacks it, so an unlisted model stays as it first came.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, revision = located(model)
    # The cache keeps each commit's files in a folder of its name.
    revision = beside.parent.name if beside else revision
    cached = try_to_load_from_cache(repository, file, revision=revision)
    return Path(
        cached if isinstance(cached, str) else hf_hub_download(repository, file, revision=revision)
    )
