"""The sums that a site computes over a group of its validation patients. Each patient counts once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedslide.client.cohorts.slide import patients_of
from fedslide.client.state import Group
from fedslide.client.summaries import Loader, patient_shares
from fedslide.common.abstention import DISTANCE_EDGES, PROBABILITY_EDGES
from fedslide.common.fusion import GRID, HeadScores
from fedslide.common.inference import Scorer
from fedslide.common.messages import GroupScore, GroupTally


def _scored(group: Group, load: Loader, scorer: Scorer) -> tuple[HeadScores, Tensor]:
    truth = torch.tensor([scorer.model.classes.index(slide.class_name) for slide in group.slides])
    return scorer(load(slide.path) for slide in group.slides), truth


def score_group(group: Group, load: Loader, scorer: Scorer) -> GroupScore:
    (scores, truth), shares = _scored(group, load, scorer), patient_shares(group.slides)
    probabilities = torch.stack([fusion.log_probabilities(scores) for fusion in GRID]).exp()
    return GroupScore(
        task=group.task,
        patients=len(patients_of(group.slides)),
        brier=(probabilities - torch.eye(probabilities.shape[2])[truth]).square().sum(2) @ shares,
        correct=(probabilities.argmax(2) == truth).float() @ shares,
    )


def tally_group(group: Group, load: Loader, scorer: Scorer) -> GroupTally:
    (scores, truth), shares = _scored(group, load, scorer), patient_shares(group.slides)
    sureness, answers = scorer.model.fusion.log_probabilities(scores).exp().max(1)
    far = torch.zeros(len(DISTANCE_EDGES))
    if scores.distances is not None:
        far = _histogram(scores.distances.amin(1), shares, DISTANCE_EDGES)
    return GroupTally(
        task=group.task,
        patients=len(patients_of(group.slides)),
        answers=_histogram(sureness, shares, PROBABILITY_EDGES),
        right_answers=_histogram(sureness, shares * (answers == truth), PROBABILITY_EDGES),
        distances=far,
    )


def _histogram(values: Tensor, weights: Tensor, edges: Sequence[float]) -> Tensor:
    return torch.zeros(len(edges)).index_add_(0, torch.bucketize(values, torch.tensor(edges[1:]), right=True), weights)
