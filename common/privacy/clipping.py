"""Bounding each patient's part of a sum."""

from collections.abc import Sequence

import torch
from torch import Tensor

Factors = Sequence[tuple[Tensor, Tensor]]
"""Blocks of `[slides, a]` and `[slides, b]`. A slide's term is its rows' outer product in each, laid end to end."""


def clipped_total(factors: Factors, owners: Tensor, weights: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """The flat total, and for each patient a length that their part does not pass.

    A patient's part is the weighted sum of their slides' terms, cut to their entry of `limits`. `owners [slides]`
    indexes those. A term that is not finite counts as zero, since an error would tell of the patient.
    """
    factors = [(left.double(), right.double()) for left, right in factors]
    lengths = torch.stack([left.norm(dim=1) * right.norm(dim=1) for left, right in factors]).norm(dim=0)
    if not (usable := lengths.isfinite()).all():
        factors = [(left.where(usable[:, None], 0), right.where(usable[:, None], 0)) for left, right in factors]
    # By the triangle inequality, which is exact for a patient with one slide.
    whole = torch.zeros_like(limits).index_add_(0, owners, weights * lengths.where(usable, 0))
    scales = (weights * torch.where(whole > limits, limits / whole, 1)[owners])[:, None]
    return torch.cat([((scales * left).T @ right).flatten() for left, right in factors]), whole.minimum(limits)
