"""The papers' losses, as pure functions."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import normalize

TEMPERATURE = 0.1


def prototype_loss(aligned: Tensor, labels: Tensor, prototypes: Tensor) -> Tensor:
    """ADaFGrad eq. 2: InfoNCE of each region `aligned [B, N, T]` against its slide's text prototype.

    `prototypes [P, T]` are unit vectors: the classes in order of label, and then the negatives.
    """
    similarities = normalize(aligned, dim=-1) @ prototypes.T / TEMPERATURE
    return functional.cross_entropy(similarities.flatten(0, 1), labels.repeat_interleave(aligned.shape[1]))


def self_similarity_loss(aligned: Tensor, regions: Tensor) -> Tensor:
    """ADaFGrad eq. 3: how far the Gram matrices of `aligned [B, N, T]` and `regions [B, N, W]` differ."""
    aligned, regions = normalize(aligned, dim=-1), normalize(regions, dim=-1)
    return functional.mse_loss(aligned @ aligned.mT, regions @ regions.mT)


def gradient_distillation_loss(slides: Tensor, references: Tensor) -> Tensor:
    """ADaFGrad eq. 10 (PPGD): one minus the cosine of the present and the past gradient, both `[B, W]`.

    With a linear head, the gradient of a logit with respect to its own row is the slide embedding.
    Rows whose reference is zero have no past, and are left out.
    """
    known = references.any(1)
    distances = 1 - (normalize(slides) * normalize(references)).sum(1)
    return (distances * known).sum() / known.sum().clamp_min(1)


def supervised_contrastive_loss(slides: Tensor, labels: Tensor) -> Tensor:
    """SCDA eq. 1 on `slides [B, W]`, averaged over each anchor's positives and the anchors that have any."""
    unit = normalize(slides, dim=-1)
    itself = torch.eye(len(slides), dtype=torch.bool, device=slides.device)
    log_shares = (unit @ unit.T / TEMPERATURE).masked_fill(itself, -1e4).log_softmax(1)
    positives = (labels[:, None] == labels) & ~itself
    counts = positives.sum(1)
    return -((log_shares * positives).sum(1) / counts.clamp_min(1)).sum() / (counts > 0).sum().clamp_min(1)


def cross_scale_loss(summaries: Tensor, regions: Tensor) -> Tensor:
    """ConSlide's CSSL, for each bag: how far the Gram matrices of its patch summaries and its regions differ.

    `summaries [B, N, levels, W]` give one term for each level. `regions` is `[B, N, W]`.
    """

    def gram(rows: Tensor) -> Tensor:
        standardised = functional.layer_norm(rows, rows.shape[-2:])
        return standardised @ standardised.mT

    return (gram(summaries.transpose(1, 2)) - gram(regions)[:, None]).square().mean((2, 3)).sum(1)
