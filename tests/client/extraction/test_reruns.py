import h5py
import numpy as np
import pytest

import fedslide
from fedslide import InputError
from fedslide.client.cohorts.bag_files import read_bag
from fedslide.common.encoders import hub
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.encoders.table import DEFAULT_TEXT_ENCODER, ENCODERS
from fedslide.common.encoders.text import SENTENCE_ENCODER_FILES, encode_sentences, folder_of
from helpers import run_command
from slides import QUICK_ENCODER, blob_slide, tiff_slide, tissue


def test_whatever_openslide_opens_is_read_and_the_rest_is_named(tmp_path):
    tiff_slide(tmp_path / "a.scanned", tissue(1024, 1024), 1.0)
    for name in ("b.isyntax", "c.png", "labels.csv"):
        (tmp_path / name).write_bytes(bytes(100))
    for _ in range(2):
        done = run_command("extract", tmp_path, "--out", tmp_path / "out", "--encoder", "resnet50", "--input-size", 32)
        named = [line.split()[0].rpartition("/")[2] for line in done.stderr.splitlines() if "not read" in line]
        assert done.returncode == 0 and named == ["b.isyntax", "c.png"] and (tmp_path / "out" / "a.h5").exists()


def test_other_settings_replace_no_bag_unasked_and_a_folder_keeps_its_tiling(tmp_path):
    slide, out = blob_slide(tmp_path / "a.ome.svs", (1800, 1800), mpp=0.5), tmp_path / "out"
    fedslide.extract(slide, out, tiling="20x-224", **QUICK_ENCODER)
    before = (out / "a.h5").read_bytes()
    with h5py.File(out / "a.h5") as file:
        assert file["coords"].attrs["patch_size_level0"] == 896
        assert np.allclose(file["features"], file["patch_features"][()].mean(1), atol=1e-5)
    (out / "a.h5").rename(out / "a.ome.h5")
    for change in ({"tiling": "regions"}, {"macenko": True}, {"mpp": 0.45}, {"input_size": 40}):
        with pytest.raises(InputError, match="--overwrite"):
            fedslide.extract(slide, out, **QUICK_ENCODER | change)
    fedslide.extract(slide, out, **QUICK_ENCODER)
    assert [path.read_bytes() for path in out.glob("*.h5")] == [before]
    fedslide.extract(slide, out, overwrite=True, **QUICK_ENCODER)
    spec = read_bag(out / "a.h5").spec
    assert (spec.tiling, spec.revision) == ("regions", ENCODERS["resnet50"].revision)


@pytest.mark.parametrize("name", ["midnight", "titan", "phikon-v2", "h-optimus-0", "uni2-h", "virchow2"])
def test_a_pathology_encoder_gets_patches_at_20x_unless_its_federation_began_otherwise(name):
    assert Recipe.choose(name).plan.mpp == 0.5 and Recipe.choose(name, "regions").plan.mpp == 1


def test_the_recorded_revision_is_fetched_and_remote_code_only_from_the_makers_history(tmp_path, monkeypatch):
    asked, old, stray = [], "a" * 40, "b" * 40
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, revision, **__: asked.append(revision) or tmp_path
    )
    monkeypatch.setattr("huggingface_hub.list_repo_commits", lambda _: [type("Commit", (), {"commit_id": old})])
    monkeypatch.setattr("fedslide.common.encoders.recipe.content_hash", lambda _: "hash")
    spec = FeatureSpec(**dict(Recipe.choose("midnight").plan), width=4, revision=old)
    Recipe.matching(spec, None)
    hub.fetch("some/code", ["config.json"], old, has_code=True)
    with pytest.raises(InputError, match="not a version that the makers"):
        hub.fetch("some/code", ["config.json"], stray, has_code=True)
    assert asked == [old, old]


def test_a_text_encoder_without_its_vocabulary_is_refused(tmp_path):
    for name in SENTENCE_ENCODER_FILES:
        (tmp_path / name).symlink_to(folder_of(DEFAULT_TEXT_ENCODER) / name)
    with pytest.raises(InputError, match="vocabulary"):
        encode_sentences(str(tmp_path), ["lung", "skin"])
