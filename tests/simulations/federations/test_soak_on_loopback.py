"""Real processes through a few faults."""

import pytest

from fedslide.simulations.soak.faults import Fault
from fedslide.simulations.soak.run import soak
from helpers import KIDNEY, LUNG


@pytest.mark.parametrize("noise", [False, True])
def test_a_short_soak_loses_nothing(tmp_path, noise):
    faults = [
        Fault("North", "supernode", 0),
        Fault("South", "full disk", 3),
        Fault("coordinator", "supervisor", 0),
        Fault("link", "cut", 2),
        Fault("South", "worker", 0),
    ]
    told = []
    assert soak(tmp_path, ("North", "South"), (LUNG,) if noise else (LUNG, KIDNEY), 4, faults, told.append, noise) == []
    assert len(told) == len(faults)
