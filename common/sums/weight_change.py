"""How far a site's local steps have moved the weights. It is no sum over patients, and bounds no one's part."""

from collections.abc import Sequence

from pydantic import PositiveInt
from torch import Tensor

from fedslide.common.networks.schedule import learning_rate, steps_in_a_round
from fedslide.common.storage.tensor_records import check_tensor
from fedslide.common.sums.protocol import AnySum, Expected, Over, Subtotal

# Honest changes are under 1, or a few where each patient has many slides.
LARGEST_CHANGE = 8


class WeightChange(AnySum[Subtotal]):
    kind, over, audited_as = "change", Over.SITE, "Update"
    stage: PositiveInt
    round: PositiveInt
    weights: Tensor

    def screen(self, subtotals: Sequence[Subtotal], expected: Expected) -> None:
        """A fresh Adam moves each weight by about the rate in a step, whatever the data, and less as steps cancel."""
        (change,) = (subtotal.total for subtotal in subtotals)
        check_tensor("the change", change, len(self.weights))
        patients = sum(count for offer in expected.offers for count in offer.patients.values())
        steps = steps_in_a_round(patients, expected.sites, expected.settings)
        most = learning_rate(self.round, expected.settings) * max(steps, 4) ** 0.75
        if (ratio := float(change.double().square().mean().sqrt()) / most) > LARGEST_CHANGE:
            raise ValueError(f"the change is {ratio:.0f} times what its training could give")
