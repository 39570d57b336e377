"""Whether a site's home model is up to date. This loads no PyTorch, since a daemon asks it all the time."""

from fedslide.client.batches.records import Batch, SetAside, TakenBack, Waiting
from fedslide.client.batches.registry import BatchRegistry
from fedslide.common.storage.records import Record


class HomeBasis(Record):
    """What the stored home model was fitted to."""

    release: int
    digest: str
    slides: tuple[int | str, ...]


class HomeSummary(Record):
    patients: int
    """0 where there were too few to help, and the site uses the release."""


def present_basis(registry: BatchRegistry) -> HomeBasis:
    store, progress = registry.store, registry.progress()
    counts = (len(store.keys(kind)) for kind in (Batch, TakenBack, SetAside))
    waiting = store.digest(Waiting) if store.has(Waiting) else ""
    return HomeBasis(release=progress.release, digest=progress.digest, slides=(*counts, waiting))


def is_stale(registry: BatchRegistry) -> bool:
    basis = present_basis(registry)
    return bool(basis.release) and registry.store.get(HomeBasis) != basis
