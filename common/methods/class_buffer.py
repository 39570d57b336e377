"""The regions that a site keeps of one class, to replay."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from fedslide.common.bags import Bag
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.tasks.task import ClassName

OFFERED_SHARE = 0.2


class ClassBuffer(TensorRecord):
    """One class's regions, each slide's side by side. Values are in half precision."""

    stored_as = "Shelf"
    name: ClassName
    seen: int
    """Slides offered so far."""
    regions_seen: int
    """All those slides' regions, kept or not."""
    regions: Tensor  # [N, D]
    patches: Tensor  # [N, k*k, D]; k is 0 for a network without a patch branch
    has_patches: Tensor  # [N]
    gradients: Tensor  # [N, width], the unit embedding of the region's slide
    slides: Tensor  # [N], which slide it came from
    patients: Tensor  # [N], a hash of that slide's patient
    keys: Tensor  # [N], the lowest stay

    @classmethod
    def of_slide(
        cls, name: ClassName, patient: str, bag: Bag, gradient: Tensor, patches: int, generator: torch.Generator
    ) -> Self:
        """A fifth of a slide's regions, and at least one."""
        count = math.ceil(OFFERED_SHARE * len(bag))
        kept = bag.select(torch.randperm(len(bag), generator=generator)[:count])
        blank = torch.zeros(count, patches, bag.regions.shape[1])
        return cls(
            name=name,
            seen=1,
            regions_seen=len(bag),
            regions=kept.regions.half(),
            patches=(blank if kept.patches is None or not patches else kept.patches).half(),
            has_patches=torch.full((count,), kept.patches is not None and patches > 0),
            gradients=gradient.half().expand(count, -1),
            slides=torch.zeros(count, dtype=torch.long),
            patients=torch.full((count,), derive_seed(patient)),
            # Random keys make a reservoir. Adding the rank takes from all slides in turn, so no large one dominates.
            keys=torch.arange(count) + torch.rand(count, generator=generator),
        )

    @classmethod
    def joined(cls, buffers: Sequence["ClassBuffer"]) -> Self:
        fields = {name: torch.cat([getattr(buffer, name) for buffer in buffers]) for name in ROW_FIELDS}
        seen = torch.tensor([buffer.seen for buffer in buffers])
        fields["slides"] += (seen.cumsum(0) - seen).repeat_interleave(torch.tensor([len(buffer) for buffer in buffers]))
        regions_seen = sum(buffer.regions_seen for buffer in buffers)
        return cls(name=buffers[0].name, seen=int(seen.sum()), regions_seen=regions_seen, **fields)

    def __len__(self) -> int:
        return self.keys.shape[0]

    def without(self, patients: Sequence[str]) -> Self:
        """As if one slide for each of these patients had never been offered. What those pushed out stays out."""
        rows = ~torch.isin(
            self.patients, torch.tensor([derive_seed(patient) for patient in patients], dtype=torch.long)
        )
        fields, seen = {name: getattr(self, name)[rows] for name in ROW_FIELDS}, self.seen - len(patients)
        fields["slides"] = fields["slides"].unique_consecutive(return_inverse=True)[1]
        return self.replace(seen=seen, regions_seen=self.regions_seen * seen // self.seen, **fields)

    def trimmed(self, quota: int) -> Self:
        rows = self.keys.argsort(stable=True)[:quota].sort().values
        return self.replace(**{name: getattr(self, name)[rows] for name in ROW_FIELDS})


ROW_FIELDS = ("regions", "patches", "has_patches", "gradients", "slides", "patients", "keys")
