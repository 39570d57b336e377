"""The manual's network and head, each in a file outside the package."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import fedslide
from fedslide import InputError
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import KIDNEY, LUNG, read_csv, run_command

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(("page", "name"), [("add-a-network.md", "attention"), ("add-a-head.md", "peaks")])
def test_it_trains_across_sites_is_saved_predicts_and_draws_a_heatmap(tmp_path, page, name):
    plugin, source = tmp_path / f"{name}.py", re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]
    plugin.write_text(source)
    assert all(f"`{module}`" in (DOCS / "api.md").read_text() for module in re.findall(r"from (fedslide\S+)", source))
    generate_cohort(tmp_path, [LUNG, KIDNEY], Shape("ABC", 20, (4, 9), width=32, with_coordinates=True))
    options = "--folds", 0, "--set", "rounds=4", "--no-figures"
    done = run_command("simulate", "auto", "--data", tmp_path, "--out", tmp_path, "--method", plugin, *options)
    assert done.returncode == 0, done.stderr
    assert (
        json.loads((tmp_path / "results.json").read_text())["methods"][name]["heads"][name]["acc"] > 45
    )  # Chance is 20.

    model, simulated = tmp_path / "models" / f"{name}-fold0.safetensors", read_csv(tmp_path / "predictions.csv")[:5]
    bags = [tmp_path / "features" / f"{row['slide_id']}.h5" for row in simulated]
    with pytest.raises(InputError, match=f"'{name}' is not installed.*--plugin"):
        fedslide.predict(model, bags)
    assert run_command("--plugin", plugin, "predict", model, *bags, "--out", tmp_path / "out").returncode == 0
    for before, row in zip(simulated, read_csv(tmp_path / "out" / "predictions.csv"), strict=True):
        assert float(row["probability"]) == pytest.approx(float(before["probability"]), abs=1e-4)
        regions = json.loads((tmp_path / "out" / "heatmaps" / row["slide_id"] / "regions.geojson").read_text())
        assert np.ptp([each["properties"]["measurements"]["relevance"] for each in regions["features"]]) > 0


def test_a_method_that_sets_a_former_flag_is_refused(cohort, tmp_path):
    source = "from fedslide.common.methods.protocol import Method\nclass Mine(Method):\n    keeps_regions = True"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match="sets keeps_regions"):
        fedslide.simulate("auto", tmp_path, data=cohort, methods=str(tmp_path / "mine.py"))
