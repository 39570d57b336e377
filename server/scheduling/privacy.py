"""Whether a stage runs under noise, and what the lead should know before it does."""

from collections.abc import Mapping, Sequence

from fedslide.common.exchange.messages import Announcement
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName
from fedslide.common.tasks.task import ClassName, Task
from fedslide.server.history import lineage
from fedslide.server.history.records import Contribution, Federation, ReleaseNote, Stage
from fedslide.server.stages.noised.statistics import patients_needed

Epsilons = dict[str, float | None]


def epsilons_of(base: ReleaseNote | None, batches: Sequence[Contribution], chosen: Epsilons) -> Epsilons | None:
    """None if the stage can run without noise: no site asks for any, and nothing that it builds on has had it."""
    has_had_noise = (base and base.privacy) or not all(batch.offer.patients for batch in batches)
    return chosen if has_had_noise or any(chosen.values()) else None


def classes_of(store: Store, batches: Sequence[Contribution]) -> tuple[ClassName, ...]:
    tasks = sorted({batch.offer.task for batch in batches})
    return tuple(ClassName(task, label) for task in tasks for label in store.require(Task, task).classes)


def to_start_over(store: Store, heard: Mapping[str, Announcement]) -> set[BatchName]:
    """Once every site has chosen no noise, the batches that were given under it."""
    if any(reply.epsilon for reply in heard.values()):
        return set()
    newest = store.get(ReleaseNote, store.last(ReleaseNote))
    names = lineage.only_noised(store) & newest.reached_by if newest and newest.privacy else set()
    names |= {BatchName(site, o.number) for site, reply in heard.items() for o in reply.offers if not o.patients}
    barred = names | lineage.erased(store)
    base = next((n for n in lineage.ancestry(store, store.last(ReleaseNote)) if barred.isdisjoint(n.reached_by)), None)
    # On a private base the next stage would have noise too, and so on for ever.
    is_possible = not (base and base.privacy) and all(name.site in heard for name in names - lineage.withdrawn(store))
    return names - lineage.erased(store) if is_possible else set()


def advice(epsilons: Epsilons, federation: Federation) -> str:
    if not federation.spec:
        return ""
    epsilon = Stage(number=0, batches=(), sites=(), epsilons=epsilons).epsilon
    needed = patients_needed(epsilon, len(epsilons), federation.spec.width)
    return f". At ε = {epsilon:g} there are too few patients for a useful release unless a class has about {needed}"
