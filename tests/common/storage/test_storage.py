import sqlite3

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from fedslide import InputError
from fedslide.common.model import Model
from fedslide.common.storage.files import write_table, written_aside
from fedslide.common.storage.store import Store
from fedslide.common.sums.scatter import Scatter
from fedslide.server.history.records import Member


def test_a_store_reopens_and_is_private(tmp_path):
    path = tmp_path / "state.db"
    Store(path).put(Scatter(directions=torch.eye(3)[:, :2].T, remainder=0.5, count=2), "a")
    assert torch.equal(Store(path).require(Scatter, "a").directions, torch.eye(3)[:2])
    assert path.stat().st_mode & 0o077 == 0


def test_numbered_records_come_back_in_order():
    store = Store()
    for number in range(12):
        store.append(Member(name="m", public_key=str(number)))
    assert [int(member.public_key) for member in store.all(Member)] == list(range(12))


def test_a_failed_transaction_writes_nothing():
    store = Store()
    with pytest.raises(ZeroDivisionError), store.transaction():
        store.append(Member(name="m", public_key=""))
        raise ZeroDivisionError
    assert store.all(Member) == []


def test_a_store_from_a_newer_version_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "state.db").execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="Upgrade"):
        Store(tmp_path / "state.db")


def test_a_model_is_a_plain_safetensors_file(model_file):
    with safe_open(model_file, "pt") as file:
        assert file.get_tensor("closed_form.matrix").shape == (32, 4096)
    assert Model.load(model_file).to_bytes() == model_file.read_bytes()


def test_other_files_are_not_models(model_file, tmp_path):
    (tmp_path / "cut").write_bytes(model_file.read_bytes()[:5000])
    save_file({"weight": torch.ones(1)}, tmp_path / "other")
    for name in ("cut", "other", "absent"):
        with pytest.raises(InputError, match=name):
            Model.load(tmp_path / name)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), written_aside(tmp_path / "file") as aside:
        aside.write_text("half")
        raise ZeroDivisionError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_formulas_stay_text_in_tables(tmp_path):
    write_table(tmp_path / "t.csv", ["=a"], [["@SUM(A1)"], [-1.5], ["007"]])
    assert (tmp_path / "t.csv").read_text().split() == ["'=a", "'@SUM(A1)", "-1.5", "007"]
