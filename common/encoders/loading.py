"""Building each family of encoder from its files."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fedslide.common.encoders.table import Encoder
from fedslide.common.runtime.errors import InputError

UNI2_SHAPE = {"img_size": 224, "patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536, "reg_tokens": 8}


class ImageModel(nn.Module):
    """Normalised images `[B, 3, S, S]` to features `[B, D]`."""

    def __init__(self, model: nn.Module, features: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self._features = model, features
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self._features(self.model, images)


def load_image_model(encoder: Encoder, folder: Path) -> ImageModel:
    match encoder.family:
        case "class-token":
            return ImageModel(load_pretrained(folder), lambda model, x: model(pixel_values=x).last_hidden_state[:, 0])
        case "pooled":
            return ImageModel(load_pretrained(folder), lambda model, x: model(pixel_values=x).pooler_output.flatten(1))
        case "clip":
            return ImageModel(
                load_pretrained(folder), lambda model, x: model.visual_projection(model.vision_model(x).pooler_output)
            )
        case "titan":
            patch_encoder, _ = load_titan(folder).return_conch()
            return ImageModel(patch_encoder.float(), _call)
        case "h-optimus":
            return ImageModel(_load_timm(folder, swiglu=False, init_values=1e-5, dynamic_img_size=False), _call)
        case "uni2":
            options = {"init_values": 1e-5, "mlp_ratio": 2.66667 * 2, "no_embed_class": True, "dynamic_img_size": True}
            return ImageModel(_load_timm(folder, swiglu=True, num_classes=0, **options, **UNI2_SHAPE), _call)
        case "virchow2":
            return ImageModel(_load_timm(folder, swiglu=True), _class_and_mean_patch_token)


def _call(model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return model(images)


def _class_and_mean_patch_token(model: Any, images: Tensor) -> Tensor:
    tokens = model.forward_features(images)
    # The register tokens lie between the class token and the patches'.
    return torch.cat([tokens[:, 0], tokens[:, model.num_prefix_tokens :].mean(1)], -1)


def quiet_transformers() -> Any:
    transformers = import_module("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_pretrained(folder: Path) -> Any:
    try:
        model, report = quiet_transformers().AutoModel.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # Damaged files fail in each reader's own way.
        raise InputError(f"The model in {folder} cannot be loaded ({error}). Download or save it again.") from None
    # transformers would fill these in at random. Unused poolers and batch counters do no harm.
    if missing := [key for key in report["missing_keys"] if "pooler" not in key and "num_batches" not in key]:
        raise InputError(f"The model in {folder} lacks weights, such as {missing[0]}. Download or save it again.")
    return model.eval()


def load_titan(folder: Path) -> Any:
    """Built from its config, and then filled. `from_pretrained` fails on this class under transformers 5."""
    transformers = quiet_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        kind = transformers.dynamic_module_utils.get_class_from_dynamic_module(
            config.auto_map["AutoModel"], str(folder)
        )
        model = kind(config)
    except ImportError as error:
        raise _needs_extra(error) from None
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.eval()


def _load_timm(folder: Path, swiglu: bool, **options: Any) -> Any:
    try:
        timm = import_module("timm")
    except (ImportError, RuntimeError) as error:  # A torchvision built for another torch raises the latter.
        raise _needs_extra(error) from None
    if swiglu:
        options |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **options)


def _needs_extra(error: Exception) -> InputError:
    return InputError(
        f"This encoder needs more packages ({error}). Install fedslide with its timm extra, "
        "`pip install '.[timm]'`, beside a torchvision that matches your torch."
    )
