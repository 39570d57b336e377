"""The gradients that sites sum under noise. Each patient's depends on their own slides and on published values."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize, one_hot, pad

from fedslide.common.networks.losses import TEMPERATURE
from fedslide.common.privacy.clipping import Factors
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.sums.protocol import Over, Slides, Sum

BIAS_INPUT, LONGEST_GRADIENT = 0.23, 0.82


class Whitening(TensorRecord):
    """A symmetric map that scales a few orthonormal directions by their gains, and all others by one gain."""

    directions: Tensor  # [rank, D]
    gains: Tensor
    rest: float

    def __call__(self, rows: Tensor) -> Tensor:
        directions = self.directions.to(rows.dtype)
        return torch.addmm(rows, (rows @ directions.T) * (self.gains - self.rest), directions, beta=self.rest)


class LinearGradient(Sum):
    """Of the log-loss of a linear layer on a bag's mean row, in whitened coordinates. The last column is the bias's."""

    kind, over, audited_as, usual_length = "gradient", Over.SITE, "Update", 0.9
    weight: Tensor  # [classes, D]
    bias: Tensor
    centre: Tensor
    whitening: Whitening

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.weight), self.weight.shape[1] + 1

    @property
    def bound(self) -> float:
        return LONGEST_GRADIENT

    def factors(self, slides: Slides) -> Factors:
        rows = slides.rows().double() - self.centre
        errors = linear(rows, self.weight.double(), self.bias.double()).softmax(1)
        errors -= one_hot(slides.labels, len(self.bias))
        return [(errors, pad(self.whitening(rows), (0, 1), value=BIAS_INPUT))]


class EmbeddingGradient(Sum):
    """Of the top of the candidate's network: its last layer, and a scale and a shift on its slide embedding.

    The loss is the log-loss, and the cross-centre constraint against the federation's class means. The rows are the
    layer's, with the bias last, and then the scale and the shift.
    """

    kind, over, audited_as = "embedding gradient", Over.SITE, "Update"
    weight: Tensor  # [classes, width]
    bias: Tensor
    scale: Tensor  # [width]
    shift: Tensor
    means: Tensor  # [classes, width], of unit length
    contrastive_weight: float
    typical: float
    """The length of a slide embedding."""

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.weight) + 2, self.weight.shape[1] + 1

    @property
    def bound(self) -> float:
        return LONGEST_GRADIENT

    def factors(self, slides: Slides) -> Factors:
        assert slides.candidate
        return self.of_embeddings(slides.candidate.embeddings(unit=False), slides.labels)

    def of_embeddings(self, given: Tensor, labels: Tensor) -> Factors:
        moved = (given.double() * self.scale + self.shift).requires_grad_()
        logits = linear(moved, self.weight.double(), self.bias.double())
        contrast = cross_entropy(normalize(moved) @ self.means.double().T / TEMPERATURE, labels, reduction="sum")
        loss = cross_entropy(logits, labels, reduction="sum") + self.contrastive_weight * contrast
        errors, slopes = torch.autograd.grad(loss, [logits, moved])
        ones = torch.ones(len(given), 1)
        return [
            (errors, pad(moved.detach() / self.typical, (0, 1), value=BIAS_INPUT)),
            *((ones, pad(BIAS_INPUT * part, (0, 1))) for part in (slopes * given, slopes)),
        ]
