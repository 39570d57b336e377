"""What earlier releases stored still opens. The files are synthetic, and must never be made again."""

import json
import pkgutil
import shutil
import sqlite3
import tarfile
from importlib import import_module
from pathlib import Path

import pytest

import fedslide
from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.cohorts.cache import Cache
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.daemon.status import read_status
from fedslide.client.privacy.audit import read_audit
from fedslide.common.daemon.state_folder import open_store
from fedslide.common.model import Model
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store
from fedslide.server.daemon.releases import export
from fedslide.server.daemon.status import read_status as coordinator_status
from fedslide.server.history.records import Timing
from fedslide.simulations.benchmarks.harness import accuracies
from helpers import head_scores, new_federation, write_csv

FIRST = Path(__file__).with_name("1")
SIDES = {"coordinator": "server", "site": "client"}


@pytest.fixture
def stopped(tmp_path):
    """Version 0.3.0's folders, stopped after round 2 of stage 2. Their keys have never guarded anything.

    `probabilities.json` has what that version answered, with its own release 2 among the models.
    """
    with tarfile.open(FIRST / "federation.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_answers_as_before(root, name, model, tolerance=1e-5, **options):
    expected = json.loads((root / "probabilities.json").read_text())[name]
    found = {answer.slide_id: answer.probabilities for answer in fedslide.predict(model, root / "bags", **options)}
    assert found == {slide: pytest.approx(row, abs=tolerance) for slide, row in expected.items()}


def test_a_model_gives_the_answer_that_it_gave():
    scores = head_scores(Model.load(FIRST / "model.safetensors"), [read_bag(FIRST / "bag.h5")[0]])
    found = scores["network"][0].tolist() + (8 * scores["closed_form"][0]).tolist()
    assert found == pytest.approx([-0.3, 0.26, 700.859, -487.193], abs=0.01, rel=0.01)


@pytest.mark.parametrize("name", ["scda", "simpleshot", "adafgrad", "adapted"])
def test_other_methods_models_do_too(stopped, name):
    assert_answers_as_before(stopped, name, stopped / "models" / f"{name}.safetensors")


def stored_kinds(package):
    modules = (
        each
        for top in ("common", package)
        for each in pkgutil.walk_packages(import_module(f"fedslide.{top}").__path__, f"fedslide.{top}.")
    )
    values = (value for module in modules for value in vars(import_module(module.name)).values())
    return {
        kind.stored_as or kind.__name__: kind for kind in values if isinstance(kind, type) and issubclass(kind, Record)
    }


@pytest.mark.parametrize("side", SIDES)
def test_every_stored_record_opens(stopped, side):
    kinds = stored_kinds(SIDES[side])
    for path in (Path(shutil.copy(FIRST / f"{side}.db", stopped)), *stopped.glob(f"*/{side}.db")):
        counts = sqlite3.connect(path).execute("SELECT kind, count(*) FROM records GROUP BY kind").fetchall()
        assert len(counts) >= 10
        assert [(kind, len(Store(path).all(kinds[kind]))) for kind, _ in counts] == counts


def reopened(root, **policy):
    federation = new_federation()
    federation.store = open_store(root / "coordinator", "coordinator")
    federation.store.put(Timing(gather_seconds=0))
    sites = [SiteFolder(root / name) for name in ("North", "South")]
    for site in sites:
        site.change_policy(policy)
        federation.join(site.store, site.path, site.key)
    return federation, sites


def newest_release(site):
    site.store.require(Model, site.store.last(Model)).save(path := site.path.with_suffix(".safetensors"))
    return path


def test_by_default_an_unfinished_stage_starts_again_under_noise_and_keeps_what_was_learned(stopped):
    federation, sites = reopened(stopped)
    before, sent = federation.store.require(Model, 1), [len(read_audit(site.store).entries) for site in sites]
    model = federation.settle()
    assert (model.release, len(model.batches), model.privacy.complete) == (2, 4, False)
    assert not coordinator_status(stopped / "coordinator").private
    for site, count in zip(sites, sent, strict=True):
        entries, _, fault = read_audit(site.store)
        assert fault is None and all("noised" in e.kind or e.kind == "Announcement" for e in entries[count:])
        status = read_status(site)
        assert 0 < status.epsilon_spent <= 8 and status.uncovered_releases == (1, 2)
        assert status.uncovered.batches == (1, 2) and status.uncovered.patients > 20
    old = [s.replace(path=str(site.path / s.path)) for site in sites for s in site.registry.batch(1).slides]
    assert accuracies(model, old, Cache())[0] >= accuracies(before, old, Cache())[0] - 10
    fedslide.adapt(sites[0].path, labelled(old[::3], stopped / "shots"), stopped / "ours.st", features_from="synthetic")


def labelled(slides, folder):
    (folder / "features").mkdir(parents=True)
    for slide in slides:
        shutil.copy(slide.path, folder / "features" / f"{slide.slide_id}.h5")
    write_csv(folder / "labels.csv", [{"slide_id": s.slide_id, "task": s.task, "label": s.label} for s in slides])
    return folder


def test_a_federation_that_was_stopped_in_mid_stage_ends_it_as_it_would_have(stopped):
    (federation, sites), rounds = reopened(stopped, epsilon=None), []
    assert_answers_as_before(stopped, "first", newest_release(sites[0]), features_from="synthetic")
    assert federation.settle(rounds.append).release == 2 and rounds == [3, 4, 5, 6]
    assert_answers_as_before(stopped, "second", newest_release(sites[1]), 1e-3, features_from="synthetic")
    for site in sites:
        assert [batch.state for batch in read_status(site).batches] == ["in release 1", "in release 2"]
        assert read_audit(site.store).fault is None


def test_an_old_folder_exports_its_release_and_shows_its_audit_record(tmp_path):
    for side in SIDES:
        shutil.copy(FIRST / f"{side}.db", tmp_path)
    export(tmp_path, tmp_path / "model.safetensors")
    assert "not recorded" in (tmp_path / "model.card.html").read_text()
    (answer,) = fedslide.predict(tmp_path / "model.safetensors", FIRST / "bag.h5")
    assert (answer.status, answer.distance) == ("ok", None)
    audit = read_audit(Store(tmp_path / "site.db"))
    assert audit.entries and audit.fault is None
