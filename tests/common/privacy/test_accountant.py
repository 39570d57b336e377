import math

import pytest
from opacus.accountants import PRVAccountant
from opacus.accountants.analysis.gdp import eps_from_mu

from fedslide import InputError
from fedslide.common.privacy.accountant import DELTA, budget_of, check_epsilon, epsilon_of


@pytest.mark.parametrize("epsilon", [0.05, 1, 2, 4, 8, 16, 100])
def test_a_budget_is_worth_its_epsilon_to_opacus(epsilon):
    assert eps_from_mu(mu=math.sqrt(budget_of(epsilon)), delta=DELTA) == pytest.approx(epsilon, rel=1e-5)
    assert epsilon_of(budget_of(epsilon)) == pytest.approx(epsilon) and epsilon_of(budget_of(epsilon)) <= epsilon + 1e-8


@pytest.mark.filterwarnings("ignore")
def test_spending_adds_up_as_opacus_finds_by_another_road():
    sums = [(3.0, 2), (4.5, 30), (9.0, 11)]
    accountant = PRVAccountant()
    accountant.history = [(deviation, 1.0, count) for deviation, count in sums]
    ours = epsilon_of(sum(count / deviation**2 for deviation, count in sums))
    assert ours == pytest.approx(accountant.get_epsilon(DELTA), abs=0.02)


@pytest.mark.parametrize("given", ["0", "-1", "nan", "inf", "1e9", "eight", ""])
def test_what_is_no_budget_is_refused(given):
    with pytest.raises(InputError, match="is not a budget"):
        check_epsilon(given)
