"""Opening the model that a user names, and checking that features fit it."""

from pathlib import Path

import torch

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.seen import Seen
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.home.refreshing import current_home
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.model import Model
from fedslide.common.runtime.errors import InputError


class MisfitError(InputError):
    """Features of another kind than the model's."""


def open_model(path: Path, home_on: torch.device | None = None) -> tuple[Model, str | None]:
    """A model file, or a site's newest release with the encoder that the site's operator has allowed.

    With a device to refresh it on, a site gives its home model.
    """
    if not path.is_dir():
        return Model.load(path), None
    if found := min(path.glob("models/*.safetensors"), default=None):
        raise InputError(f"{path} is a simulation's folder. Give one of its models, such as {found}.")
    site = SiteFolder(path)
    if home_on:
        model = current_home(site.registry, BagLoader(Cache(), site.path), home_on)
    else:
        model = site.store.get(Model, site.store.last(Model))
    if model:
        return model, site.encoder
    raise InputError(f"{path} holds no release yet. `fedslide site status` says what it waits for.")


def seen_by(model: Path) -> Seen:
    return Seen.of_patients(SiteFolder(model).registry.patients_used()) if model.is_dir() else Seen.beside(model)


def check_features(source: Path, found: FeatureSpec, model: Model) -> None:
    if fault := found.mismatch(model.spec):
        remedy = "Give the slides themselves, or extract them as the model's were."
        if found.encoder is None and model.spec.encoder and not model.spec.weights_hash:
            remedy = f"If that is what made it, say so with --features-from {model.spec.encoder}."
        elif found.encoder and not found.weights_hash and model.spec.encoder is None:
            remedy = "The model was trained without --features-from, so leave it out."
        elif not model.spec.weights_hash:
            remedy = "Extract the slides with the tool and the encoder that made the model's bags."
        raise MisfitError(f"{source} has {fault} by this model. {remedy}")
