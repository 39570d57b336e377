"""From slides' values to patients'. A patient counts once, however many slides they have."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedslide.client.cohorts.slide import Slide, patients_of


def patient_weights(slides: Sequence[Slide]) -> Tensor:
    """`[patients, slides]`, sparse, with patients in order of id. Each row sums to one."""
    index = {patient: row for row, patient in enumerate(sorted(patients_of(slides)))}
    owners = torch.tensor([index[slide.patient] for slide in slides])
    shares = 1 / owners.bincount()[owners]
    return torch.sparse_coo_tensor(torch.stack([owners, torch.arange(len(slides))]), shares, check_invariants=False)


def patient_means(slides: Sequence[Slide], values: Tensor) -> Tensor:
    """`[slides, ...]` to `[patients, ...]`."""
    return (patient_weights(slides) @ values.reshape(len(slides), -1)).view(-1, *values.shape[1:])
