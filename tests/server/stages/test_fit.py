import pytest
import torch

from fedslide.common.encoders.table import DEFAULT_TEXT_ENCODER
from fedslide.common.release.calibration import TEMPERATURES, fit_fusion, ways_to_share
from fedslide.common.release.fusion import Fusion
from fedslide.common.storage.store import Store
from fedslide.common.sums.protocol import Subtotal
from fedslide.common.tasks.task import ClassName
from fedslide.server.aggregation.weights import average
from fedslide.server.stages.calibrate import task_score
from fedslide.server.stages.prototypes import TEMPLATES, prototype_buffer
from helpers import KIDNEY, LUNG

USUAL = Fusion(shares=(0.2, 0.8))
GRID = [Fusion(shares=way, temperature=heat) for way in ways_to_share(USUAL) for heat in TEMPERATURES]


def score(patients, best=0, task=None, correct=0.0):
    losses = torch.full((len(GRID),), 100.0)
    losses[best] = 0
    total = torch.stack([losses, losses, torch.full_like(losses, correct)])
    return Subtotal(task=task, patients=patients, total=total.view(3, -1, len(TEMPERATURES)))


def test_average_by_hand():
    changes = {"a": torch.tensor([4.0, 0]), "b": torch.tensor([0.0, 8])}
    assert average(changes, {"a": 30, "b": 10, "absent": 99}).tolist() == [3, 2]


def test_the_fusion_minimises_the_summed_loss():
    assert fit_fusion([score(9, best=7), score(9, best=40), score(9, best=40)], USUAL) == (GRID[40], True)


def test_too_few_patients_leave_the_release_uncalibrated():
    assert fit_fusion([score(5, best=7)], USUAL) == fit_fusion([], USUAL) == (USUAL, False)


def test_a_tasks_score_comes_from_its_own_groups():
    scores = [score(5, task="a", correct=5), score(15, task="a", correct=10), score(9, correct=1)]
    assert task_score(scores, "a", USUAL, USUAL).accuracy == pytest.approx(0.75)
    assert task_score(scores, "b", USUAL, USUAL) is None


def test_prototypes_carry_meaning_and_negatives_appear_once():
    classes = [ClassName("nsclc", "LUAD"), ClassName("nsclc", "LUSC"), ClassName("rcc", "PRCC")]
    buffer = prototype_buffer(Store(), DEFAULT_TEXT_ENCODER, {"nsclc": LUNG, "rcc": KIDNEY}, classes)
    assert len(set(TEMPLATES)) == 22
    assert buffer.shape == (3 + 3 + 2, 384)
    torch.testing.assert_close(buffer.norm(dim=1), torch.ones(8))
    assert buffer[0] @ buffer[1] > buffer[0] @ buffer[2] > buffer[0] @ buffer[3]
