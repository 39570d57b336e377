"""Tests of membership on noised totals, by the coordinator together with the largest site.

That site takes its own part and its own noise out of every total. The tester then works out each patient's clipped
term in each sum, exactly as the patient's site would, and asks how far the totals lean that way.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedslide.client.batches.records import Batch
from fedslide.client.cohorts.apart import Apart
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.patients import patient_weights
from fedslide.client.cohorts.slide import Slide
from fedslide.common.exchange import messages
from fedslide.common.exchange.flower_private import from_wire
from fedslide.common.model import Model
from fedslide.common.privacy.accountant import budget_of
from fedslide.common.privacy.masks import GRID
from fedslide.common.release.scorer import Scorer
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import Policy
from fedslide.common.sums.protocol import Over, Slides, Sum
from fedslide.simulations.benchmarks.harness import CPU
from fedslide.simulations.benchmarks.membership.evidence import Lineup, federation_for, lineups_of, teach
from fedslide.simulations.studies.study import Study

RIDGES = (0.3, 3, 30)
FAMILIES = {"products": "scatter", "gradient": "gradients", "embedding gradient": "gradients"}
# Four folds in five train, less the tenth for validation.
USUALLY_IN = 0.72
KNOWING_EVERYONE = "with every other patient's slides too"


class Tested(NamedTuple):
    model: Model
    lineups: list[Lineup]
    clues: dict[str, list[Tensor]]


def attack_totals(study: Study, training: list[Slide], others: list[Slide], method: str, epsilon: float) -> Tested:
    federation = federation_for(study, method, Policy(), epsilon)
    ((helper, _),) = Counter(str(slide.site) for slide in training).most_common(1)
    seen: dict[bytes, tuple[messages.Collect, Tensor]] = {}

    def overhear(site: str, asked: bytes, answered: bytes) -> None:
        if (message := from_wire(asked)).metadata.message_type == messages.Collect.message_type:
            request = messages.unpack(message, messages.Collect)
            words = messages.unpack(from_wire(answered), messages.Masked).words
            assert request.noise
            digest = hashlib.sha256(request.to_bytes()).digest()
            if site == helper:  # Of its reply only the masks are needed, to cancel the other sites'.
                key = federation.sites[site].gate.noiser.key
                words = torch.from_numpy(key.mask(request.noise.peers, digest, len(words)))
            seen[digest] = request, words + (seen[digest][1] if digest in seen else 0)

    federation.overhear(overhear)
    model = teach(federation, study, training)
    everyone = [*training, *others]
    batches = {
        (name.site, federation.registries[name.site].store.require(Batch, name.number).task): name
        for name in model.batches
    }
    apart = Apart(Store(), BagLoader(federation.cache), study.spec.width)
    patients = sorted({slide.patient for slide in everyone})
    index, left = (
        {patient: row for row, patient in enumerate(patients)},
        torch.full((len(patients),), budget_of(epsilon)),
    )
    # For each family of sums: the products of patients' terms with the totals, and with one another.
    leanings: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(patients)))
    grams: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(patients), len(patients)))
    for request, words in seen.values():
        (wanted,), noise = request.sums, request.noise
        assert noise and isinstance(wanted, Sum)
        if wanted.over == Over.VALIDATION:
            continue
        fractions = dict(zip(request.batches, noise.fractions, strict=True))
        slides = [slide for slide in everyone if batches.get((str(slide.site), slide.task)) in fractions]
        weights = patient_weights(slides)
        rows = torch.tensor([index[patient] for patient in sorted({slide.patient for slide in slides})])
        leaning, gram = _products(request, slides, apart, (words * GRID).float())
        leaning, gram = weights @ leaning, weights @ (weights @ gram).T
        asked = weights @ torch.tensor([fractions[batches[str(slide.site), slide.task]] for slide in slides])
        limits = (asked * left[rows]).sqrt().clamp_max(wanted.bound / noise.deviation)
        scales = (limits / gram.diag().sqrt().clamp_min(1e-9)).clamp_max(1 / noise.deviation)
        left[rows] = (left[rows] - scales**2 * gram.diag()).clamp_min(0)
        family = FAMILIES.get(wanted.kind, "class means")
        leanings[family][rows] += scales * leaning
        grams[family][rows[:, None], rows] += scales[:, None] * gram * scales

    helpers = torch.tensor(sorted({index[slide.patient] for slide in everyone if slide.site == helper}))
    scores = {family: _scores(leanings[family], grams[family], helpers) for family in leanings}
    scores["the release"] = _margins(model, everyone, apart)
    scores["all together"] = torch.cat(list(scores.values()), 1)
    pool = torch.tensor(sorted(set(index.values()) - set(helpers.tolist())))
    scores[KNOWING_EVERYONE] = _unmixed(
        sum(leanings.values(), torch.zeros(())), sum(grams.values(), torch.zeros(())), pool
    )
    lineups = [lineup for lineup in lineups_of(federation, model, others) if lineup.batch.site != helper]
    of_lineups = [[index[p] for p in sorted({slide.patient for slide in lineup.slides})] for lineup in lineups]
    return Tested(model, lineups, {name: [own[rows].double() for rows in of_lineups] for name, own in scores.items()})


def _products(request: messages.Collect, slides: Sequence[Slide], apart: Apart, total: Tensor) -> tuple[Tensor, Tensor]:
    """Of the slides' terms: with the total, and with one another."""
    (wanted,), noise = request.sums, request.noise
    assert noise and isinstance(wanted, Sum)
    labels = torch.tensor([noise.classes.index(slide.class_name) for slide in slides])
    candidate = apart.answers(Scorer(request.candidate, CPU), slides) if request.candidate else None
    factors = wanted.factors(Slides(apart.bags(slides), None, labels, candidate, None, partial(apart.rows, slides)))
    factors = [(one_hot(labels, len(noise.classes)), factors[0][1])] if wanted.over == Over.CLASS else factors
    blocks = [(left.float(), right.float()) for left, right in factors]
    parts = total.split([left.shape[1] * right.shape[1] for left, right in blocks])
    leanings = [
        (left @ part.view(left.shape[1], -1) * right).sum(1) for (left, right), part in zip(blocks, parts, strict=True)
    ]
    return torch.stack(leanings).sum(0), torch.stack([left @ left.T * (right @ right.T) for left, right in blocks]).sum(
        0
    )


def _scores(leaning: Tensor, gram: Tensor, helpers: Tensor) -> Tensor:
    """As it is, and without what the helper's own patients show to be common to everyone."""
    leaning, gram = leaning.double(), gram.double()
    found = [(leaning, gram.diag())]
    for ridge in RIDGES:
        common = torch.linalg.solve(gram[helpers][:, helpers] + ridge * torch.eye(len(helpers)), gram[helpers])
        found.append((leaning - leaning[helpers] @ common, gram.diag() - (common * gram[helpers]).sum(0)))
    columns = [(own, own / length.clamp_min(1e-9).sqrt(), own - length / 2, length) for own, length in found]
    return torch.stack([column for each in columns for column in each], 1).float()


def _unmixed(leaning: Tensor, gram: Tensor, pool: Tensor) -> Tensor:
    """The least-squares guess at who of the whole pool is in the totals. No real coordinator knows so much."""
    gram, found = gram[pool][:, pool].double(), torch.zeros(len(leaning), len(RIDGES))
    rest = leaning[pool].double() - USUALLY_IN * gram.sum(1)
    for column, ridge in enumerate(RIDGES):
        found[pool, column] = torch.linalg.solve(gram + 2 * ridge * torch.eye(len(pool)), rest).float()
    return found


def _margins(model: Model, slides: Sequence[Slide], apart: Apart) -> Tensor:
    """How sure the release, and each of its heads, is of each patient's true class."""
    answers = apart.answers(Scorer(model, CPU), slides)
    truth = torch.tensor([model.classes.index(slide.class_name) for slide in slides])[:, None]
    outputs = [answers.log_probabilities(), *answers.scores()]
    margins = [each.gather(1, truth)[:, 0] - each.scatter(1, truth, -1e9).logsumexp(1) for each in outputs]
    return patient_weights(slides) @ torch.stack(margins, 1)
