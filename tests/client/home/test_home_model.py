import pytest
import torch

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.home.basis import is_stale
from fedslide.client.home.refreshing import current_home
from fedslide.common.exchange.messages import Release
from fedslide.common.model import Model
from fedslide.common.release.scorer import Scorer
from fedslide.common.settings import Settings
from fedslide.simulations.benchmarks.harness import accuracies
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import CPU, KIDNEY, LUNG, load_cohort, new_federation, teach


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    shape = Shape(("North", "South", "West"), 75, (3, 6), width=32, holdings={"North": ["nsclc"]})
    slides, spec = load_cohort(generate_cohort(tmp_path_factory.mktemp("cohort"), [LUNG, KIDNEY], shape))
    return [slide for n, slide in enumerate(slides) if n % 3], spec, slides[::3]


def home(federation, site):
    return current_home(federation.registries[site], BagLoader(federation.cache), CPU)


def accuracy(model, slides, **having):
    return accuracies(model, [s for s in slides if all(getattr(s, k) == v for k, v in having.items())], Cache())[0]


def test_under_a_useless_release_it_is_as_good_as_the_site_alone(data):
    (slides, spec, test), federation = data, new_federation("statistics", epsilon=0.05)
    release = teach(federation, slides, spec)
    alone = teach(new_federation("statistics"), [slide for slide in slides if slide.site == "South"], spec)
    scores = [accuracy(model, test, site="South") for model in (release, home(federation, "South"), alone)]
    assert scores[0] < 60 and scores[1] >= scores[2] - 5


def test_it_names_classes_that_the_site_never_had_and_never_leaves(data, tmp_path):
    (slides, spec, test), federation = data, new_federation("statistics", epsilon=8)
    release, own = teach(federation, slides, spec), home(federation, "North")
    assert own.local and accuracy(own, test, site="North") >= accuracy(release, test, site="North") - 5
    assert accuracy(own, test, task="rcc") >= accuracy(release, test, task="rcc") - 10
    own.save(tmp_path / "home.safetensors")
    Model.load(tmp_path / "home.safetensors")
    with pytest.raises(ValueError, match="never sent"):
        Release(model=own, digest="", lineage=(), settings=Settings(), seed=0)

    bag, scorer = federation.cache.bag(test[0].path), Scorer(own, CPU)
    descriptors = scorer.describe([bag])
    outputs = scorer.log_probabilities(descriptors)[0]
    relevance = scorer.relevance(bag, [each[0] for each in descriptors], outputs, 0)
    # Doubling a region of a long bag moves the log-odds by its relevance.
    longer = [bag.select(torch.cat([torch.arange(len(bag)).repeat(200), torch.tensor([n])])) for n in range(len(bag))]
    odds = torch.cat([outputs[None], scorer.log_probabilities(scorer.describe(longer))]).double()
    odds = odds[:, 0] - odds[:, 1:].logsumexp(1)
    assert torch.allclose(200 * (odds[1:] - odds[0]).float(), relevance, atol=0.1 * relevance.abs().max())


@pytest.mark.parametrize("epsilon", [8, None])
def test_a_small_site_gets_the_release_until_later_slides_make_it_enough(data, epsilon):
    (slides, spec, _), federation = data, new_federation("statistics", epsilon=epsilon)
    north = [slide for slide in slides if slide.site == "North"]
    release = teach(federation, [*north[::7], *(slide for slide in slides if slide.site != "North")], spec)
    registry = federation.registries["North"]
    assert is_stale(registry) and home(federation, "North").to_bytes() == release.to_bytes() and not is_stale(registry)
    federation.add([north[-1].replace(patient=registry.batched()[0].patient), *north[2::7]], spec)
    assert is_stale(registry) and home(federation, "North").local
    federation.settle()
    assert north[-1].slide_id in {slide.slide_id for slide in registry.at_home()}
    assert (north[-1].slide_id in {slide.slide_id for slide in registry.batched()}) == bool(epsilon)
