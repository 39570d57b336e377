"""What adding some slides would send, found by adding them in a transaction that is never committed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedslide.client.batches.records import Batch
from fedslide.client.batches.withheld import Withheld, withheld
from fedslide.client.cohorts.slide import Slide, patients_of
from fedslide.client.daemon.folder import SiteFolder
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.sums.batches import Policy
from fedslide.common.sums.sketch import SKETCH_WIDTH
from fedslide.common.tasks.task import Subtype, Task, built_in_tasks, find_task


class Sending(NamedTuple):
    what: str
    patients: int
    size: str


class Preview(NamedTuple):
    sent: list[Sending]
    withheld: list[Withheld]


def preview_of(site: SiteFolder, task: str, slides: Sequence[Slide], spec: FeatureSpec | None) -> Preview:
    """`spec` is None for slides that have yet to be extracted. A task that is not known yet is taken to come."""
    registry, catalogue = site.registry, site.registry.catalogue()
    known = spec or catalogue.spec
    with site.store.rehearsal():
        registry.form_batches(catalogue)
        before = site.store.keys(Batch)
        if slides and not find_task(catalogue.tasks, task):
            expected = find_task(built_in_tasks().values(), task) or Task(
                name=task, classes={s.label: Subtype() for s in slides}
            )
            catalogue = catalogue.replace(tasks=(*catalogue.tasks, expected))
        registry.add(task, slides, known or FeatureSpec(**dict(site.invitation.features), width=1))
        registry.form_batches(catalogue)
        batches = [batch for batch in registry.open_batches() if batch.number not in before]
        profile, width = registry.profile, known.width if known else None
        sent = [
            line
            for batch in batches
            for line in (
                _noised_lines(batch, profile.epsilon) if profile.epsilon else _lines(batch, profile.policy, width)
            )
        ]
        return Preview(sent, withheld(registry))


def _noised_lines(batch: Batch, epsilon: float) -> Iterator[Sending]:
    training, validation = (len(patients_of(slides)) for slides in (batch.training, batch.validation))
    cost = f"noised and masked, within each patient's ε of {epsilon:g}"
    yield Sending(f"Counts, mean features and scatter: {cost}", training, "fixed by the classes and features, once")
    yield Sending(f"Clipped gradients, and mean embeddings: {cost}", training, "the same, each round")
    yield Sending(f"Validation scores: {cost}", validation, "under 1 kB, each stage")


def _lines(batch: Batch, policy: Policy, width: int | None) -> Iterator[Sending]:
    def size(sketches: int, rows: int) -> str:
        return (
            f"{'' if width else 'at least '}{4 * (sketches * SKETCH_WIDTH + rows * (width or 0)) / 1000:,.0f} kB, once"
        )

    patients = len(patients_of(batch.training))
    for label, count in batch.counts().items():
        yield Sending(f"{label}: its count, and its mean features", count, size(1, 1))
        yield Sending(f"{label}: its mean embedding", count, "under 2 kB, once")
    rank, of_regions = policy.directions(patients), policy.directions(patients, of_regions=True)
    yield Sending(
        f"The scatter: {rank} directions of slides, and {of_regions} of regions",
        patients,
        size(rank, rank + of_regions),
    )
    yield Sending("Changes to the network's weights", patients, "the network's size, each round")
    yield Sending(
        f"Validation scores, in groups of {policy.min_patients} or more",
        len(patients_of(batch.validation)),
        "4 kB a group, each stage",
    )
