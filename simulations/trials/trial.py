"""One method on one fold: a federation lives through the scenario, and each release is scored."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedslide.client.batches.withheld import withheld
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.slide import Slide
from fedslide.client.home.refreshing import current_home
from fedslide.client.privacy.budget import spending
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.heads.linear import ROUNDS
from fedslide.common.model import Model, Network
from fedslide.common.networks.classifier import Architecture
from fedslide.common.networks.learner import Learner
from fedslide.common.networks.table import architecture_for, class_of
from fedslide.common.privacy.accountant import epsilon_of
from fedslide.common.questions.scores import NEVER
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.sums.batches import Policy
from fedslide.common.tasks.task import Task
from fedslide.server.history.records import Federation, Hold, ReleaseNote
from fedslide.server.stages.noised.network import NETWORK_ROUNDS
from fedslide.simulations.federations.local import LocalFederation
from fedslide.simulations.results import FoldResult, Prediction, WithheldClass
from fedslide.simulations.studies.timeline import Moment
from fedslide.simulations.studies.variants import Variant
from fedslide.simulations.trials.peak_memory import peak_gpu_megabytes, peak_megabytes, reset_peak
from fedslide.simulations.trials.scoring import FUSED, Examiner, Snapshot, joined

EVERYONE = ""
NOTHING_LEAVES = Policy(min_patients=1, patients_per_direction=2)
"""For learning inside one site."""


@dataclass(frozen=True)
class Trial:
    variant: Variant
    federation: Federation
    fold: int
    tasks: list[Task]
    spec: FeatureSpec
    moments: list[Moment]
    test: list[Slide]
    policy: Policy
    epsilon: float | None = None
    with_homes: bool = False

    @property
    def architecture(self) -> Architecture:
        """A method without a network weighs as little as mean pooling does."""
        method = self.variant.method()
        kind = method.network if any(issubclass(head, Network) for head in method.heads) else "pooling"
        return architecture_for(kind, self.spec, self.federation.settings.width)


class TrialOutcome(TensorRecord):
    """The rows follow the test slides."""

    result: FoldResult
    predictions: tuple[Prediction, ...]
    probabilities: Tensor
    """Of all the scenario's classes."""
    confidence: Tensor
    """The probability of the true class."""
    embeddings: Tensor | None


Models = dict[str, bytes]
"""The final release under `EVERYONE` or, where sites stay alone, each site's."""


@dataclass
class Party:
    """Sites that learn together, and the test slides that their model answers for."""

    federation: LocalFederation
    rows: list[int]
    examiner: Examiner
    model: Model | None = None
    snapshots: dict[str, Snapshot] | None = None

    def live_through(self, moment: Moment, spec: FeatureSpec, on_round: Callable[[int], None]) -> bool:
        """Whether it ends with a new release."""
        self.federation.add(moment.slides, spec)
        before, self.model = self.model, self.federation.settle(on_round, moment.away)
        if self.model is None or (before and before.release == self.model.release):
            return False
        self.snapshots = self.examiner.examine(self.model)
        return True


def run_trial(
    trial: Trial, device: torch.device, cache: Cache, advance: Callable[[float], None]
) -> tuple[TrialOutcome, Models]:
    """`advance` is told each fraction of the trial as it is done."""
    started, seed = time.perf_counter(), trial.federation.seed
    reset_peak(device)
    examiner = Examiner(trial.test, trial.tasks, seed, cache, device)
    parties = _parties(trial, device, cache)
    history, arrivals = _live(trial, parties, advance)
    models = {name: party.model for name, party in parties.items() if party.model}
    if not models:
        raise InputError(
            f"In fold {trial.fold} no site has {trial.policy.min_patients} training patients of any class, so "
            "nothing may leave a site. Add patients, use --pooled, or lower min_patients in a scenario file."
        )

    shared, untrained, embeddings = models.get(EVERYONE), None, None
    if shared and shared.network:
        embeddings = examiner.embeddings(shared).half()
        if not class_of(shared.network.architecture.kind).needs_only_the_mean and len(history) > 1:
            untrained = examiner.untrained(Learner.seeded(shared.network.architecture, 0, seed).network)
    heads = {head: examiner.summarise([stage[head] for stage in history], arrivals, untrained) for head in history[0]}
    verdicts = np.full(len(trial.test), "unfamiliar")  # It stays so for a site that has no model.
    for party in parties.values():
        if party.model and party.snapshots:
            verdicts[party.rows] = party.examiner.verdicts(party.model, party.snapshots[FUSED])
    by_stage = []
    for stage, snapshots in enumerate(history):
        accuracies = zip(examiner.tasks, examiner.task_accuracies(snapshots[FUSED].known, False).tolist(), strict=True)
        by_stage.append({task: value for task, value in accuracies if arrivals.get(task, len(history) - 1) <= stage})
    federations = [party.federation for party in parties.values()]
    final = history[-1][FUSED].known
    at_home = _at_home(trial, federations[0], final, device) if shared and trial.with_homes else None
    stores = [registry.store for federation in federations for registry in federation.registries.values()]
    result = FoldResult(
        fold=trial.fold,
        metrics=heads.pop(FUSED) | examiner.abstention(history[-1][FUSED], verdicts),
        heads=heads,
        home=None if at_home is None else examiner.final_scores(at_home),
        epsilon_spent=trial.epsilon and epsilon_of(max(max(spending(store).values(), default=0) for store in stores)),
        warnings=tuple(note.remark for each in federations for note in each.store.all(ReleaseNote) if note.remark),
        accuracy_by_stage=tuple(by_stage),
        fusion=shared.fusion if shared else None,
        thresholds=shared.thresholds if shared else None,
        calibrated=all(model.calibrated for model in models.values()),
        withheld=tuple(
            WithheldClass(site=site, **entry._asdict())
            for federation in federations
            for site, registry in sorted(federation.registries.items())
            for entry in withheld(registry)
        ),
        held={hold.name: hold.reason for federation in federations for hold in federation.store.all(Hold)},
        seconds=time.perf_counter() - started,
        peak_megabytes=peak_megabytes(),
        peak_gpu_megabytes=peak_gpu_megabytes(device),
        bytes_from_sites=federations[0].grid.bytes_from_sites if shared else 0,
        bytes_to_sites=federations[0].grid.bytes_to_sites if shared else 0,
    )
    outcome = TrialOutcome(
        result=result,
        predictions=_predictions(examiner, final, verdicts.tolist(), final if at_home is None else at_home),
        probabilities=torch.from_numpy(np.exp(final)),
        confidence=torch.from_numpy(np.exp(final[np.arange(len(final)), examiner.truth])),
        embeddings=embeddings,
    )
    return outcome, {name: model.to_bytes() for name, model in models.items()}


def _parties(trial: Trial, device: torch.device, cache: Cache) -> dict[str, Party]:
    method = trial.variant.method()
    rows: dict[str, list[int]] = {}
    for row, slide in enumerate(trial.test):
        rows.setdefault(str(slide.site) if trial.variant.stays_alone else EVERYONE, []).append(row)
    policy = NOTHING_LEAVES if trial.variant.stays_alone else trial.policy
    return {
        name: Party(
            LocalFederation(trial.federation, method, trial.tasks, policy, device, cache, trial.epsilon, trial.fold),
            own,
            Examiner([trial.test[row] for row in own], trial.tasks, trial.federation.seed, cache, device),
        )
        for name, own in sorted(rows.items())
    }


def _live(
    trial: Trial, parties: dict[str, Party], advance: Callable[[float], None]
) -> tuple[list[dict[str, Snapshot]], dict[str, int]]:
    """The snapshots after each stage, and the stage that first taught each task."""
    history: list[dict[str, Snapshot]] = []
    arrivals: dict[str, int] = {}
    per_stage = 1 / len(trial.moments) / len(parties)
    per_round = per_stage / (1 + (ROUNDS + NETWORK_ROUNDS if trial.epsilon else trial.federation.settings.rounds))
    rounds: list[int] = []

    def on_round(number: int) -> None:
        rounds.append(number)
        advance(per_round)

    for moment in trial.moments:
        released = False
        for name, party in parties.items():
            own = moment if name == EVERYONE else Moment([slide for slide in moment.slides if slide.site == name])
            released |= party.live_through(own, trial.spec, on_round)
            advance(per_stage - len(rounds) * per_round)
            rounds.clear()
        if released:
            known = {task.name for party in parties.values() if party.model for task in party.model.tasks}
            arrivals = dict.fromkeys(known, len(history)) | arrivals
            parts = [(party.rows, party.snapshots) for party in parties.values() if party.snapshots]
            history.append(parts[0][1] if EVERYONE in parties else joined(parts, len(trial.test)))
    return history, arrivals


def _at_home(trial: Trial, federation: LocalFederation, released: np.ndarray, device: torch.device) -> np.ndarray:
    """The release's answers, with each site's own rows answered by its home model."""
    found = released.copy()
    for site, registry in federation.registries.items():
        rows = [row for row, slide in enumerate(trial.test) if slide.site == site]
        if rows and (home := current_home(registry, BagLoader(federation.cache), device)) and home.local:
            own = Examiner(
                [trial.test[row] for row in rows], trial.tasks, trial.federation.seed, federation.cache, device
            )
            found[rows] = own.examine(home)[FUSED].known
    return found


def _predictions(
    examiner: Examiner, released: np.ndarray, verdicts: Sequence[str], at_home: np.ndarray
) -> tuple[Prediction, ...]:
    def answer(row: np.ndarray) -> tuple[str, str, float]:
        task, label = examiner.classes[int(row.argmax())] if row.max() > NEVER else ("", "")
        return task, label, round(float(np.exp(row.max())), 6)

    return tuple(
        Prediction(
            s.slide_id, s.task, s.label, *answer(row), s.patient, str(s.centre or s.site), verdict, *answer(home)
        )
        for s, row, verdict, home in zip(examiner.slides, released, verdicts, at_home, strict=True)
    )
