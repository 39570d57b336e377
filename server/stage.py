"""One stage, from its committed list of batches to a release. Each step is stored, so a stage resumes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fedslide.common import messages
from fedslide.common.batches import BatchName, Offer
from fedslide.common.classifier import Architecture, Kind
from fedslide.common.closed_form import ClosedFormHead, sum_moments
from fedslide.common.learner import Learner
from fedslide.common.methods.protocol import Methods
from fedslide.common.model import Model, Network
from fedslide.common.networks import build_network
from fedslide.common.projector import nearest_mean_head
from fedslide.common.seeds import derive_seed
from fedslide.common.statistics import BatchStatistics, sketch_matrix
from fedslide.common.store import Store
from fedslide.common.tasks.task import ClassName, Task
from fedslide.common.tensor_records import TensorRecord
from fedslide.server import aggregation, screening
from fedslide.server.class_means import drawn_references, with_class_means
from fedslide.server.link import Link
from fedslide.server.prototypes import prototype_buffer
from fedslide.server.state import Contribution, Federation, ReleaseNote, Stage, report


class SketchMatrix(TensorRecord):
    matrix: Tensor


class References(TensorRecord):
    """A batch's class-mean PPGD gradients, under its stage's final weights. They never change."""

    means: Tensor


class Checkpoint(TensorRecord):
    """A stage's weights after its newest finished round."""

    round: int
    weights: Tensor


class StageRun:
    def __init__(
        self, stage: Stage, store: Store, link: Link, methods: Methods, on_round: Callable[[int], None]
    ) -> None:
        self.stage, self.store, self.link, self.on_round = stage, store, link, on_round
        self.federation = store.require(Federation)
        self.settings = self.federation.settings
        self.method = methods[self.federation.method]
        self._uses_class_means = self.method.network != "hit" and not self.method.uses_text
        assert self.federation.spec is not None, "the first stage fixes the feature spec"
        self.spec = self.federation.spec
        self.tasks = {task.name: task for task in store.all(Task)}

        self.previous = store.get(Model, stage.number - 1)
        self.earlier = store.require(ReleaseNote, stage.number - 1).batches if self.previous else ()
        self.batches = tuple(sorted((*self.earlier, *stage.batches), key=lambda batch: batch.name))
        patients: Counter[ClassName] = Counter()
        for batch in self.batches:
            patients.update({ClassName(batch.offer.task, label): n for label, n in batch.offer.patients.items()})
        self.old_classes = self.previous.classes if self.previous else ()
        self.classes = (*self.old_classes, *sorted(set(patients) - set(self.old_classes)))
        self.patients = tuple(patients[name] for name in self.classes)

    def run(self) -> None:
        statistics = self._collect_statistics() if self.method.uses_statistics else []
        trainers = self._trainers() if self.method.trains_network else {}
        head = None
        if self.method.has_closed_form:
            moments = sum_moments([batch.site for batch in self.batches], statistics, self.classes, self.settings)
            head = ClosedFormHead.solve(self._matrix(), moments)
        candidate = Model(
            method=self.federation.method,
            release=self.stage.number,
            synthetic=self.federation.synthetic,
            spec=self.spec,
            tasks=tuple(self.tasks[name] for name in dict.fromkeys(name.task for name in self.classes)),
            classes=self.classes,
            patients=self.patients,
            batches=tuple(batch.name for batch in self.batches),
            contributors=tuple(sorted({*trainers, *(self.previous.contributors if self.previous else ())})),
            network=self._network(self.method.network, trainers, statistics) if self.method.network else None,
            closed_form=head,
        )
        if self._uses_class_means and candidate.network:
            candidate = candidate.replace(network=self._with_class_means(candidate, candidate.network, statistics))
        self._release(candidate)

    def _matrix(self) -> Tensor:
        if not self.store.has(SketchMatrix):
            self.store.put(SketchMatrix(matrix=sketch_matrix(self.spec.width, self.federation.seed)))
        return self.store.require(SketchMatrix).matrix

    def _collect_statistics(self) -> list[BatchStatistics]:
        """Those of every batch so far. A site is asked only once for each."""
        missing = [batch for batch in self.stage.batches if not self.store.has(BatchStatistics, str(batch.name))]
        matrix = self._matrix()
        requests = {
            site: messages.Describe(batches=_numbers(missing, site), sketch_matrix=matrix)
            for site in {batch.site for batch in missing}
        }

        def screen(site: str, reply: messages.Description) -> None:
            screening.check_description(reply, _offers(missing, site), self.spec.width)

        for site, reply in self.link.ask(requests, messages.Description, screen).items():
            for number, statistics in zip(requests[site].batches, reply.statistics, strict=True):
                self.store.put(statistics, f"{site}/{number}")
        return [self.store.require(BatchStatistics, str(batch.name)) for batch in self.batches]

    def _trainers(self) -> dict[str, float]:
        """The sites that train, and the weight of each in the average."""
        rehearsed = []
        if self.method.rehearses_everywhere and self.settings.buffer_regions:
            rehearsed = [batch for batch in self.earlier if batch.site in self.stage.sites]
        weights: dict[str, float] = defaultdict(float)
        for batches, share in (
            (self.stage.batches, 1 - self.settings.rehearsal_share),
            (rehearsed, self.settings.rehearsal_share),
        ):
            patients = sum(batch.patients for batch in batches)
            for batch in batches:
                weights[batch.site] += share * batch.patients / patients
        return weights

    def _network(self, kind: Kind, trainers: dict[str, float], statistics: list[BatchStatistics]) -> Network:
        settings, number = self.settings, self.stage.number
        architecture = Architecture.for_features(self.spec, settings.width, kind)
        if not trainers:
            network = Network.of(build_network(architecture, len(self.classes)))
            if self.method.uses_text:
                return network.replace(weights=nearest_mean_head(self._prototypes()[: len(self.classes)]))
            return network
        if self.previous and self.previous.network:
            architecture = self.previous.network.architecture
        elif statistics:
            architecture = aggregation.magnifying(architecture, statistics)
        brief = self._brief(architecture, statistics, len(trainers))
        learner = Learner.seeded(brief.architecture, brief.text_width, brief.seed)
        learner.network.grow(self.old_classes, brief.seed)
        if self.previous and not self.method.starts_over:
            learner.load_vector(self.store.require(Checkpoint, number - 1).weights)
        learner.network.grow(self.classes[len(self.old_classes) :], brief.seed)
        state = self.store.get(Checkpoint, number) or Checkpoint(round=0, weights=learner.to_vector())

        briefs = {site: brief.replace(batches=_numbers(self.stage.batches, site)) for site in trainers}
        self.link.ask(briefs, messages.Done)

        def screen(_: str, update: messages.Update) -> None:
            screening.check_tensor("the change", update.change, len(state.weights))

        for round_number in range(state.round + 1, settings.rounds + 1):
            request = messages.Round(stage=number, round=round_number, weights=state.weights)
            updates = self.link.ask(dict.fromkeys(trainers, request), messages.Update, screen)
            change = aggregation.average({site: update.change for site, update in updates.items()}, trainers)
            state = Checkpoint(round=round_number, weights=state.weights + change)
            self.store.put(state, number)
            report(self.store, round=round_number)
            self.on_round(round_number)
        learner.load_vector(state.weights)
        return Network.of(learner.network)

    def _prototypes(self) -> Tensor:
        return prototype_buffer(self.store, self.federation.text_encoder, self.tasks, self.classes)

    def _brief(self, architecture: Architecture, statistics: list[BatchStatistics], sites: int) -> messages.Brief:
        prototypes = population = None
        if self.method.uses_text:
            prototypes = self._prototypes()
        if statistics:
            references = [self._references(batch, architecture.width) for batch in self.batches]
            population = aggregation.population(
                [batch.site for batch in self.batches], statistics, references, self.classes
            )
        return messages.Brief(
            stage=self.stage.number,
            method=self.federation.method,
            settings=self.settings,
            seed=self.federation.seed,
            architecture=architecture,
            classes=self.classes,
            patients=self.patients,
            batches=(),
            sites=sites,
            prototypes=prototypes,
            population=population,
        )

    def _references(self, batch: Contribution, width: int) -> Tensor:
        stored = self.store.get(References, str(batch.name))
        return stored.means if stored else torch.zeros(len(batch.offer.patients), width)

    def _assess(self, candidate: Model) -> tuple[list[messages.GroupScore], dict[BatchName, Tensor]]:
        """The sites' validation scores and, for a method that uses them, the new batches' references."""
        wanted = candidate.network and (self.method.uses_statistics or self._uses_class_means)
        new = self.stage.batches if wanted else ()
        width = candidate.network.architecture.width if candidate.network else 0
        requests = {
            site: messages.Candidate(model=candidate, references_for=_numbers(new, site)) for site in self.stage.sites
        }
        replies = self.link.ask(
            requests,
            messages.Assessment,
            lambda site, reply: screening.check_assessment(reply, _offers(new, site), width),
        )
        references = {
            BatchName(site, number): means
            for site, reply in replies.items()
            for number, means in zip(requests[site].references_for, reply.references, strict=True)
        }
        return [score for reply in replies.values() for score in reply.scores], references

    def _with_class_means(self, candidate: Model, network: Network, statistics: list[BatchStatistics]) -> Network:
        _, references = self._assess(candidate)
        for index, batch in enumerate(self.batches):
            if batch.name not in references and self.method.trains_network:
                seed = derive_seed(self.federation.seed, "class means", *batch.name)
                references[batch.name] = drawn_references(statistics[index], network.build(), seed)
        width = network.architecture.width
        means = [references.get(batch.name, self._references(batch, width)) for batch in self.batches]
        return with_class_means(network, self.batches, means, self.classes)

    def _release(self, candidate: Model) -> None:
        scores, references = self._assess(candidate)
        fusion, calibrated = aggregation.fit_fusion(scores)
        by_task = {task.name: aggregation.task_score(scores, task.name, fusion) for task in candidate.tasks}
        with self.store.transaction():
            for name, means in references.items():
                self.store.put(References(means=means), str(name))
            self.store.put(candidate.replace(fusion=fusion, calibrated=calibrated), candidate.release)
            self.store.put(
                ReleaseNote(number=candidate.release, batches=self.batches, scores=by_task), candidate.release
            )


def _offers(batches: Iterable[Contribution], site: str) -> list[Offer]:
    return [batch.offer for batch in batches if batch.site == site]


def _numbers(batches: Iterable[Contribution], site: str) -> tuple[int, ...]:
    return tuple(offer.number for offer in _offers(batches, site))
