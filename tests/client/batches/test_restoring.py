"""Real folders, restored from older copies."""

import shutil
import sqlite3
import subprocess
import sys

import pytest

from fedslide import InputError
from fedslide.client.batches.restoring import Offered
from fedslide.client.cohorts.cache import Cache
from fedslide.client.daemon import folder as engineer
from fedslide.client.daemon.intake import add_cohort
from fedslide.client.daemon.status import read_status
from fedslide.client.exchange.site import Site
from fedslide.common.daemon.state_folder import open_store
from fedslide.common.encoders.feature_spec import Origin
from fedslide.common.methods.table import METHODS
from fedslide.common.storage.store import Store
from fedslide.server.daemon import folder as lead
from fedslide.server.daemon.releases import export, withdraw
from fedslide.server.daemon.status import read_status as lead_status
from fedslide.server.history.records import Timing
from fedslide.simulations.federations.loopback import wait_for
from helpers import CPU, new_federation, read_csv, write_csv


class CountedOutside(Site):
    def __init__(self, store, methods, cache, device, identity, folder, seed):
        super().__init__(store, METHODS, Cache(), CPU, identity, folder)


class World:
    def __init__(self, root, cohort, epsilon):
        self.root, self.cohort, self.federation = root, cohort, new_federation("statistics")
        lead.create(root / "fed", "127.0.0.1:1", Origin.declared("x"), method="statistics")
        lead.add_task(root / "fed", "nsclc")
        engineer.create(root / "site", root / "fed" / "invitation.toml", "North", {"epsilon": epsilon})
        lead.admit(root / "fed", root / "site" / "request.toml")
        self.federation.store = open_store(root / "fed", "coordinator")
        self.federation.store.put(Timing(gather_seconds=0))
        self.federation.impostors["North"] = CountedOutside
        self.start("site")

    def start(self, name):
        self.site = engineer.SiteFolder(self.root / name)
        self.federation.join(self.site.store, self.site.path, self.site.key)

    def add(self, *wards, first=None):
        shutil.rmtree(folder := self.root / "ward", ignore_errors=True)
        folder.mkdir()
        (folder / "features").symlink_to(self.cohort / "features")
        rows = [row for row in read_csv(self.cohort / "labels.csv") if row["site"] in wards and row["task"] == "nsclc"]
        write_csv(folder / "labels.csv", rows[:first])
        add_cohort(self.site, "nsclc", folder, "x")
        return self.federation.settle()

    def states(self):
        return {batch.number: batch.state for batch in read_status(self.site).batches}


@pytest.fixture(autouse=True)
def _no_greeting(monkeypatch):
    monkeypatch.setattr("fedslide.client.daemon.intake.greet", lambda *_, **__: None)


@pytest.mark.parametrize("epsilon", [None, 8])
def test_a_restored_site_loses_no_new_batch_and_counts_none_twice(tmp_path, cohort, epsilon):
    world = World(tmp_path, cohort, epsilon)
    world.add("North")
    engineer.back_up(world.site, tmp_path / "copy")
    world.add("South")
    world.start("copy")
    model = world.add("West")
    assert [name.number for name in model.batches] == [1, 2, 3] and "add its 40 slides again" in world.states()[2]
    assert (
        world.add("South", first=30).release == model.release
        and "wait for the rest" in read_status(world.site).waiting[0].reason
    )
    assert world.add("North", "South", "West").release == model.release and not read_status(world.site).waiting
    assert all(state.startswith("in release") for state in world.states().values())
    assert epsilon or 95 < sum(model.patients) <= 120


def test_without_its_counter_a_lost_batch_is_taken_back(tmp_path, cohort):
    world = World(tmp_path, cohort, None)
    first = world.add("North")
    engineer.back_up(world.site, tmp_path / "copy")
    both = world.add("South")
    world.federation.sites["North"].gate.noiser.budgets.counter.delete(Offered, 2)
    world.start("copy")
    assert world.federation.settle().patients == first.patients and "add its slides again" in world.states()[2]
    assert world.add("South").patients == both.patients


def test_restoring_a_coordinator_undoes_no_withdrawal(tmp_path, cohort, monkeypatch):
    World(tmp_path, cohort, None).add("North")
    for name in ("copy", "far"):
        lead.back_up(tmp_path / "fed", tmp_path / name)
    withdraw(tmp_path / "fed", "North")
    status = lead_status(tmp_path / "copy")
    assert status.sites[0].revoked and status.releases[0].withdrawn == ("North/1",) and not status.problems
    with pytest.raises(InputError, match="was withdrawn"):
        export(tmp_path / "copy", tmp_path / "model.safetensors")
    lead.admit(tmp_path / "copy", tmp_path / "site" / "request.toml")
    assert not lead_status(tmp_path / "fed").sites[0].revoked
    monkeypatch.setattr("fedslide.common.daemon.counter.find_counter", lambda *_: tmp_path / "absent")
    assert "Repeat any `revoke`" in lead_status(tmp_path / "far").problems[0]


def test_no_store_needs_shared_memory(tmp_path):
    sqlite3.connect(tmp_path / "old.db").executescript(
        "PRAGMA journal_mode = WAL; PRAGMA user_version = 1;"
    ).connection.close()
    for name in ("old.db", "new.db"):
        Store(tmp_path / name)
        assert sqlite3.connect(tmp_path / name).execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_crash_that_repeats_shows_with_its_cause_even_where_files_cannot_grow(tmp_path, cohort):
    World(tmp_path, cohort, None)
    script = f"""
import resource, sys
from pathlib import Path
from fedslide.common.daemon.supervisor import Child, supervise
resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
work = "open({str(tmp_path / "big")!r}, 'wb', 0).writelines([bytes(9000)] * 2)"
supervise(Path(sys.argv[1]), [Child("worker", "timeit", [work])])
"""
    for side, status in (
        ("site", lambda: read_status(engineer.SiteFolder(tmp_path / "site"))),
        ("fed", lambda: lead_status(tmp_path / "fed")),
    ):
        with subprocess.Popen([sys.executable, "-c", script, tmp_path / side], stderr=subprocess.PIPE) as daemon:
            try:
                (problem,) = wait_for(lambda status=status: status().problems, 30)
            finally:
                daemon.terminate()
        assert all(words in problem for words in ("worker has crashed", "File too large", "ulimit -f"))


def test_an_old_copy_does_not_bring_an_old_policy_back(tmp_path, cohort):
    world, pins = World(tmp_path, cohort, None), ("3f2a-91c0-77de-0b41-a6e2-5c18",)
    world.add("North")
    engineer.back_up(world.site, tmp_path / "copy")
    world.site.change_policy({"epsilon": 4, "pinned": pins})
    restored = engineer.SiteFolder(tmp_path / "copy").registry.profile
    assert (restored.epsilon, restored.pinned) == (4, pins)
