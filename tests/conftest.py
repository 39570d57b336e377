import os
import shutil
from pathlib import Path

import pytest
import torch

from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import KIDNEY, LUNG, QUICK, load_cohort, new_federation, teach


def pytest_collection_modifyitems(items):
    """The longest files go first, so that both workers end together."""
    items.sort(key=lambda item: not item.path.name.endswith(("_on_loopback.py", "test_docs.py")))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["FEDSLIDE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("counters"))
    # The tests' networks are too small for more threads to help.
    # Beside the other worker, a command's idle threads would spin on the core that it needs.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEDSLIDE_TEST_DATA"):
        pytest.skip("FEDSLIDE_TEST_DATA is not set")
    return Path(os.environ["FEDSLIDE_TEST_DATA"])


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """Two tasks at three sites. Do not change it: use `own_cohort`."""
    shape = Shape(sites=("North", "South", "West"), patients=20, regions=(3, 9), width=32)
    return generate_cohort(tmp_path_factory.mktemp("cohort"), [LUNG, KIDNEY], shape)


@pytest.fixture
def own_cohort(cohort, tmp_path):
    return Path(shutil.copytree(cohort, tmp_path / "cohort"))


@pytest.fixture(scope="session")
def slides_and_spec(cohort):
    return load_cohort(cohort)


@pytest.fixture(scope="session")
def model_file(slides_and_spec, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    teach(new_federation(**QUICK), *slides_and_spec).save(path)
    return path
