"""How a stage spends its patients' budgets. Sites hold it to their own limits, whatever it plans."""

import math
from collections.abc import Collection, Mapping

from fedslide.common.privacy.accountant import budget_of
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.protocol import Over, Sum

OWN_STAGE = 0.8
# A later stage may take `LATER / (age + LATER_DELAY)` of what a patient has left, so that it never runs out.
LATER, LATER_DELAY = 1.8, 1.33
VALIDATION_IN_OWN_STAGE = 0.5


class Shares:
    def __init__(
        self, epsilon: float, declared: float, ages: Mapping[BatchName, int], own: Collection[BatchName]
    ) -> None:
        """`declared` is the sum of all the shares that will be asked of the stage's `own` batches' training patients.

        `ages` has, for each batch that may be asked about, the stages under noise that it has been in.
        """
        self._budget, self._scale, self._ages, self._own = budget_of(epsilon), OWN_STAGE / declared, ages, own
        self._used = self._rehearsed = self._validated = 0.0

    def forgo(self, share: float) -> None:
        """A declared share that will not be asked for after all goes to the sums that are left."""
        self._scale *= (OWN_STAGE - self._used) / (OWN_STAGE - self._used - share * self._scale)

    def take(self, wanted: Sum, share: float, rehearsed: float = 0) -> tuple[float, dict[BatchName, float]]:
        """The noise for the next sum, and for each batch the fraction of what is left that a patient may spend on it.

        For a sum over validation patients, `share` is of all that the stage asks of them.
        """
        if wanted.over == Over.VALIDATION:
            allowed = {name: VALIDATION_IN_OWN_STAGE * 2 / (age + 2) for name, age in self._ages.items()}
            fractions = {name: _of_the_rest(each * share, each * self._validated) for name, each in allowed.items()}
            self._validated, share = self._validated + share, VALIDATION_IN_OWN_STAGE * share
        else:
            share, fractions = share * self._scale, {}
            for name, age in self._ages.items():
                if age and rehearsed:
                    allowed_now = min(LATER / (age + LATER_DELAY), OWN_STAGE)
                    fractions[name] = _of_the_rest(allowed_now * rehearsed, allowed_now * self._rehearsed)
                elif rehearsed or name in self._own:
                    fractions[name] = _of_the_rest(share, self._used)
            self._used, self._rehearsed = self._used + share, self._rehearsed + rehearsed
        return wanted.usual_length * wanted.bound / math.sqrt(share * self._budget), fractions


def _of_the_rest(share: float, used: float) -> float:
    return share / max(1 - used, share)
