"""What earlier releases stored still opens. The files are synthetic, and must never be made again."""

import shutil
import sqlite3
from importlib import import_module
from pathlib import Path

import pytest

import fedslide
from fedslide.common.store import Store

FIRST = Path(__file__).with_name("1")
HOMES = {
    "coordinator": ("server.state", "server.stage", "server.prototypes"),
    "site": ("client.state", "client.policy", "client.site", "common.joining", "common.messages"),
}


def test_a_model_gives_the_answer_that_it_gave():
    (answer,) = fedslide.predict(FIRST / "model.safetensors", FIRST / "bag.h5")
    assert answer.probabilities["nsclc/LUAD"] == pytest.approx(1.0, abs=1e-4)


@pytest.mark.parametrize("side", HOMES)
def test_every_stored_record_opens(tmp_path, side):
    path = Path(shutil.copy(FIRST / f"{side}.db", tmp_path))
    kinds = {name: value for home in HOMES[side] for name, value in vars(import_module(f"fedslide.{home}")).items()}
    counts = sqlite3.connect(path).execute("SELECT kind, count(*) FROM records GROUP BY kind").fetchall()
    assert len(counts) >= 10
    assert [(kind, len(Store(path).all(kinds[kind]))) for kind, _ in counts] == counts
