"""Bags that do not fit the cache, and results that are remembered."""

import h5py
import numpy as np
import pytest
import torch

import fedslide
from fedslide import InputError
from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.listing import BAG_SUFFIXES, one_file_each
from fedslide.client.cohorts.loader import BagLoader
from fedslide.common.model import Model
from fedslide.common.release.scorer import Scorer
from helpers import CPU, head_scores, load_cohort, write_csv


def test_rows_of_a_large_bag_are_the_same_from_the_disk_as_from_memory(tmp_path):
    path, rows, rng = tmp_path / "a.h5", np.array([4000, 7, 7, 0]), np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["features"], file["patch_features"] = rng.normal(size=(5000, 32)), rng.normal(size=(5000, 4, 32))
    small, large, expected = Cache(1), Cache(64), read_bag(path).bag.select(rows)
    for cache in (small, large):
        assert cache.length(str(path)) == 5000
        (found,) = cache.samples([str(path)], lambda _: rows, CPU)
        assert torch.equal(found.regions, expected.regions) and torch.equal(found.patches, expected.patches)
    assert small.bytes_held == 0 < large.bytes_held


def test_scores_are_computed_again_only_for_other_weights(slides_and_spec, model_file, monkeypatch):
    slides, model, loader, calls = slides_and_spec[0][:9], Model.load(model_file), BagLoader(Cache()), []
    network, closed_form = model.heads
    for kind in map(type, model.heads):
        monkeypatch.setattr(
            kind, "describe", lambda head, bags, work=kind.describe: calls.append(head.kind) or work(head, bags)
        )
    doubled = network.replace(weights={name: 2 * value for name, value in network.weights.items()})
    models = model, Model.load(model_file), model.replace(heads=(doubled, closed_form))
    found = [loader.answers(Scorer(each, CPU), slides).scores() for each in models]
    assert sorted(calls) == ["closed_form", "network", "network"]
    for each, scores in zip(models, found, strict=True):
        assert all(map(torch.equal, scores, head_scores(each, loader.bags(slides)).values()))


def test_a_trident_folder_with_a_spreadsheet_is_a_cohort_unless_it_mixes_encoders(tmp_path, model_file):
    def write(name, encoder):
        with h5py.File(tmp_path / "features_uni_v2" / f"{name}.h5", "w") as file:
            file.create_dataset("features", data=np.full((3, 32), float(ord(name)))).attrs["encoder"] = encoder
        with h5py.File(tmp_path / "patches" / f"{name}_patches.h5", "w") as file:
            file["coords"] = np.ones((3, 2))

    for folder in ("features_uni_v2", "patches"):
        (tmp_path / folder).mkdir()
    write_csv(tmp_path / "my cases.csv", [{"slide_id": name, "label": "x", "site": "A"} for name in "ab"])
    write("a", "uni_v2")
    write("b", "uni_v2")
    assert (
        [slide.slide_id for slide in load_cohort(tmp_path)[0]]
        == [*one_file_each(tmp_path, BAG_SUFFIXES, "")]
        == ["a", "b"]
    )
    model = Model.load(model_file)
    model.replace(spec=load_cohort(tmp_path)[1]).save(tmp_path / "model")
    write("b", "hoptimus0")
    assert [answer.status == "failed" for answer in fedslide.predict(tmp_path / "model", tmp_path)] == [False, True]
    assert [answer.status == "failed" for answer in fedslide.predict(model_file, tmp_path)] == [False, True]
    with pytest.raises(InputError, match=r"row 3: .*b\.h5 has maker TRIDENT hoptimus0 where TRIDENT uni_v2"):
        load_cohort(tmp_path)


def test_one_embedding_saved_with_its_whole_table_is_still_one_row(tmp_path):
    torch.save(torch.randn(3000, 512)[7], tmp_path / "a.pt")
    assert Cache(1).samples([str(tmp_path / "a.pt")], np.arange, CPU)[0].regions.shape == (1, 512)
