"""Keeping a site's home model in step with its release and its slides."""

import torch

from fedslide.client.batches.records import Batch
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.cohorts.apart import Apart
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.slide import patients_of
from fedslide.client.home.basis import HomeBasis, HomeSummary, present_basis
from fedslide.client.home.home_model import home_model
from fedslide.common.model import Model
from fedslide.common.storage.tensor_records import TensorRecord


class Home(TensorRecord):
    model: Model | None


def current_home(registry: BatchRegistry, loader: BagLoader, device: torch.device) -> Model | None:
    """The home model, fitted again if anything has changed. It is the release where the site cannot improve on that."""
    store = registry.store
    with store.transaction():
        basis, release = present_basis(registry), store.get(Model, store.last(Model))
        if release is None:
            return None
        if store.get(HomeBasis) == basis:
            return store.require(Home).model or release
        slides = registry.at_home()
        held = (store.get(Batch, name.number) for name in release.batches if name.site == registry.profile.name)
        taught = patients_of(slide for batch in held if batch for slide in batch.training)
    model = home_model(release, slides, taught, Apart(store, loader, release.spec.width), registry.profile.seed, device)
    with store.transaction():
        for record in (Home(model=model), HomeSummary(patients=len(patients_of(slides)) if model else 0), basis):
            store.put(record)
    return model or release
