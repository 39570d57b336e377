"""The built-in encoders: where each lives, how its images are prepared, and on what terms it may be used."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedslide.common.runtime.errors import InputError, suggest

Colour = tuple[float, float, float]
Family = Literal["class-token", "pooled", "clip", "titan", "h-optimus", "uni2", "virchow2"]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
H_OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
DEFAULT_ENCODER = "midnight"
DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_TEXT_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
LOCAL = "local"
RESTRICTED = "CC BY-NC-ND 4.0, gated: non-commercial use only"


@dataclass(frozen=True)
class Encoder:
    name: str
    repository: str
    family: Family
    licence: str
    weights: tuple[str, ...] = ("model.safetensors",)
    normalisation: tuple[Colour, Colour] = IMAGENET
    input_size: int = 224
    resampling: Literal["bilinear", "bicubic"] = "bicubic"
    tiling: str = "regions"
    """The default, whose patches are at the scale that it was trained on."""
    revision: str | None = None
    """A commit on the hub that is known to work."""

    @property
    def has_text_side(self) -> bool:
        return self.family in ("clip", "titan")

    @property
    def runs_remote_code(self) -> bool:
        return self.family == "titan"

    @property
    def needs_timm(self) -> bool:
        return self.family in ("titan", "h-optimus", "uni2", "virchow2")

    @property
    def files(self) -> tuple[str, ...]:
        return "config.json", *self.weights


PICKLED = ("pytorch_model.bin",)  # Read with weights_only, which runs no code.
ENCODERS = {
    encoder.name: encoder
    for encoder in (
        Encoder(
            "midnight",
            "kaiko-ai/midnight",
            "class-token",
            "MIT",
            normalisation=HALVES,
            resampling="bilinear",
            tiling="20x-224",
        ),
        Encoder(
            "titan",
            "MahmoodLab/TITAN",
            "titan",
            f"{RESTRICTED}, models trained on its outputs included",
            weights=("model.safetensors", "conch_v1_5_pytorch_model.bin"),
            input_size=448,
            tiling="20x-512",
            resampling="bilinear",
        ),
        Encoder("plip", "vinid/plip", "clip", "research use only", PICKLED, CLIP),
        Encoder("phikon-v2", "owkin/phikon-v2", "class-token", "Owkin's non-commercial licence", tiling="20x-224"),
        Encoder(
            "h-optimus-0",
            "bioptimus/H-optimus-0",
            "h-optimus",
            "Apache-2.0, gated",
            PICKLED,
            H_OPTIMUS,
            tiling="20x-224",
        ),
        Encoder("uni2-h", "MahmoodLab/UNI2-h", "uni2", RESTRICTED, PICKLED, resampling="bilinear", tiling="20x-256"),
        Encoder("virchow2", "paige-ai/Virchow2", "virchow2", RESTRICTED, tiling="20x-224"),
        Encoder(
            "resnet50",
            "microsoft/resnet-50",
            "pooled",
            "Apache-2.0",
            revision="34c2154c194f829b11125337b98c8f5f9965ff19",
        ),
        Encoder(
            "dinov2-small",
            "facebook/dinov2-small",
            "class-token",
            "Apache-2.0",
            revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
        ),
    )
}
LOCAL_FAMILIES: dict[str, Family] = {
    "clip": "clip",
    **dict.fromkeys(("vit", "dinov2", "dinov2_with_registers", "deit"), "class-token"),
    **dict.fromkeys(("resnet", "convnext", "convnextv2", "regnet", "swin"), "pooled"),
}


def find_encoder(name_or_folder: str) -> Encoder:
    """A built-in encoder by its name or its repository's, or a folder that `transformers` saved."""
    for encoder in ENCODERS.values():
        if name_or_folder.lower() in (encoder.name, encoder.repository.lower()):
            return encoder
    if Path(name_or_folder).is_dir():
        return _local_encoder(Path(name_or_folder).absolute())
    raise InputError(
        f"Unknown encoder {name_or_folder!r}. {suggest(name_or_folder, ENCODERS)} Or give a model's folder."
    )


def _local_encoder(folder: Path) -> Encoder:
    weights = tuple(sorted(path.name for path in folder.glob("model*.safetensors")))
    try:
        config = json.loads((folder / "config.json").read_bytes())
        preparation = json.loads((folder / "preprocessor_config.json").read_bytes())
        normalisation = tuple(preparation["image_mean"]), tuple(preparation["image_std"])
    except (OSError, ValueError, KeyError, TypeError):
        weights = ()
    if not weights:
        raise InputError(
            f"{folder} must hold config.json, model.safetensors, and a preprocessor_config.json with image_mean and "
            "image_std. Save the model and its image processor there with save_pretrained."
        )
    kind = str(config.get("model_type"))
    if kind not in LOCAL_FAMILIES:
        raise InputError(
            f"{folder} holds a model of type {kind!r}, which is not supported. {suggest(kind, LOCAL_FAMILIES)}"
        )
    size = preparation.get("crop_size") or preparation.get("size") or 224
    side = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
    resampling: Literal["bilinear", "bicubic"] = "bilinear" if preparation.get("resample") == 2 else "bicubic"
    # The name leaves the site in the feature spec, so it is not the path. The weights' hash tells folders apart.
    return Encoder(LOCAL, str(folder), LOCAL_FAMILIES[kind], "its maker's", weights, normalisation, side, resampling)


def text_side(image_encoder: str | None, trusted: bool) -> str:
    """The text encoder that goes with an image encoder. One that runs remote code must have been asked for."""
    encoder = ENCODERS.get(image_encoder or "")
    if encoder and encoder.has_text_side and (trusted or not encoder.runs_remote_code):
        return encoder.name
    return DEFAULT_TEXT_ENCODER
