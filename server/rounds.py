"""A stage's rounds of training. The weights are stored after each, so that a stage resumes."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor

from fedslide.common import messages
from fedslide.common.classifier import Architecture
from fedslide.common.learner import Learner
from fedslide.common.model import Network
from fedslide.common.statistics import BatchStatistics
from fedslide.common.tensor_records import TensorRecord
from fedslide.server import aggregation, screening
from fedslide.server.link import Link
from fedslide.server.state import report
from fedslide.server.syllabus import Syllabus, numbers_of


class Checkpoint(TensorRecord):
    """A stage's weights after its newest finished round."""

    round: int
    weights: Tensor


def trainers_of(syllabus: Syllabus) -> dict[str, float]:
    """The sites that train, and the weight of each in the average."""
    settings, rehearsed = syllabus.settings, []
    if syllabus.method.rehearses_everywhere and settings.buffer_regions:
        rehearsed = [batch for batch in syllabus.earlier if batch.site in syllabus.stage.sites]
    weights: dict[str, float] = defaultdict(float)
    for batches, share in (
        (syllabus.stage.batches, 1 - settings.rehearsal_share),
        (rehearsed, settings.rehearsal_share),
    ):
        patients = sum(batch.patients for batch in batches)
        for batch in batches:
            weights[batch.site] += share * batch.patients / patients
    return weights


def train(
    syllabus: Syllabus,
    architecture: Architecture,
    statistics: Sequence[BatchStatistics],
    link: Link,
    on_round: Callable[[int], None],
) -> Network:
    store, stage, trainers = syllabus.store, syllabus.stage, trainers_of(syllabus)
    brief = _brief(syllabus, architecture, statistics, len(trainers))
    learner = Learner.seeded(architecture, brief.text_width, brief.seed)
    learner.network.grow(syllabus.old_classes, brief.seed)
    if syllabus.previous and not syllabus.method.starts_over:
        learner.load_vector(store.require(Checkpoint, syllabus.previous.release).weights)
    learner.network.grow(syllabus.classes[len(syllabus.old_classes) :], brief.seed)
    state = store.get(Checkpoint, stage.number) or Checkpoint(round=0, weights=learner.to_vector())
    link.ask({site: brief.replace(batches=numbers_of(site, stage.batches)) for site in trainers}, messages.Done)

    def screen(_: str, update: messages.Update) -> None:
        screening.check_tensor("the change", update.change, len(state.weights))

    for round_number in range(state.round + 1, syllabus.settings.rounds + 1):
        request = messages.Round(stage=stage.number, round=round_number, weights=state.weights)
        updates = link.ask(dict.fromkeys(trainers, request), messages.Update, screen)
        change = aggregation.average({site: update.change for site, update in updates.items()}, trainers)
        state = Checkpoint(round=round_number, weights=state.weights + change)
        store.put(state, stage.number)
        report(store, round=round_number)
        on_round(round_number)
    learner.load_vector(state.weights)
    return Network.of(learner.network)


def _brief(
    syllabus: Syllabus, architecture: Architecture, statistics: Sequence[BatchStatistics], sites: int
) -> messages.Brief:
    population = None
    if statistics:
        references = [syllabus.references(batch, architecture.width) for batch in syllabus.batches]
        population = aggregation.population(
            [batch.site for batch in syllabus.batches], statistics, references, syllabus.classes
        )
    return messages.Brief(
        stage=syllabus.stage.number,
        method=syllabus.federation.method,
        settings=syllabus.settings,
        seed=syllabus.federation.seed,
        architecture=architecture,
        classes=syllabus.classes,
        patients=syllabus.patients,
        batches=(),
        sites=sites,
        prototypes=syllabus.prototypes() if syllabus.method.uses_text else None,
        population=population,
    )
