"""Fitting weights and thresholds at one hospital, to answers from models that did not see those patients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedslide.client.cohorts.patients import patient_weights
from fedslide.client.cohorts.slide import Slide, patients_of
from fedslide.common.release.abstention import Thresholds
from fedslide.common.release.calibration import fit_thresholds
from fedslide.common.settings import Settings
from fedslide.common.sums.protocol import Subtotal
from fedslide.common.sums.validation import tally_of


class Judged:
    """Slides with their true labels. Each patient counts once."""

    def __init__(self, slides: Sequence[Slide], labels: Tensor) -> None:
        self._labels, self._patients = labels, len(patients_of(slides))
        self._shares = patient_weights(slides).sum(0).to_dense() if slides else torch.zeros(0)

    def weights(self, scores: Tensor, usual: Sequence[float], doubt: float) -> Tensor:
        """For `scores [heads, slides, classes]`, by least log-loss. They stay within about `doubt` of `usual`."""
        from scipy.optimize import minimize  # Half a second, which `predict` with a model file need not pay.

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights = torch.tensor(values, requires_grad=True)
            outputs = torch.tensordot(weights, scores.double(), 1).log_softmax(1)
            right = outputs[torch.arange(len(self._labels)), self._labels]
            loss = ((weights - torch.tensor(usual)) / doubt).square().sum() / 2 - self._shares.double() @ right
            return float(loss.detach()), torch.autograd.grad(loss, weights)[0].numpy()

        return torch.tensor(minimize(objective, usual, jac=True, bounds=[(1e-3, None)] * len(usual)).x).float()

    def thresholds(self, outputs: Tensor, released: Thresholds) -> Thresholds:
        """For these log-probabilities, at the release's stated accuracy and with its limit of familiarity."""
        tally = Subtotal(total=self._shares @ tally_of(outputs, self._labels), patients=self._patients)
        found = fit_thresholds([tally], Settings(stated_accuracy=stated_accuracy(released)), has_shapes=False)
        return found.replace(greatest_distance=released.greatest_distance)


def stated_accuracy(released: Thresholds) -> float:
    return released.stated_accuracy or Settings().stated_accuracy
