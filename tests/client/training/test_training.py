from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedslide.client.batches.records import Batch
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.exchange.statistics import describe
from fedslide.client.training.sampling import BufferedRegions, ReplaySource, replay_schedule, schedule
from fedslide.common.bags import Bag, scale_rows
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.heads.moments import simulated_directions
from fedslide.common.methods.buro import BuRo
from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.methods.stand_ins import StandIns
from fedslide.common.settings import Settings
from fedslide.common.sums.batches import Policy
from fedslide.common.sums.population import population_of
from fedslide.common.sums.sketch import sketch_matrix
from fedslide.common.tasks.task import ClassName
from helpers import CPU, slide

restock = BuRo().restock
A, B = ClassName("nsclc", "LUAD"), ClassName("nsclc", "LUSC")


def offered(name, slides, regions=20):
    """Slide i's regions, patches and gradient all hold the value i."""
    generator = torch.Generator().manual_seed(0)
    for number in map(float, range(slides)):
        bag = Bag(torch.full((regions, 2), number), torch.full((regions, 4, 2), number))
        yield ClassBuffer.of_slide(name, f"p{number}", bag, torch.full((3,), number), 4, generator)


def test_a_fifth_of_each_slide_is_kept_with_its_patches_and_gradient():
    (buffer,) = restock([], offered(A, 3), capacity=100)
    assert buffer.regions[:, 0].tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert buffer.patches[:, 0, 0].tolist() == buffer.gradients[:, 0].tolist() == buffer.slides.tolist()
    assert buffer.slides.tolist() == buffer.regions[:, 0].tolist()


def test_a_large_class_does_not_starve_a_small_one():
    buffers = restock(restock([], offered(A, 3), 100), offered(B, 200), 100)
    assert {buffer.name: len(buffer) for buffer in buffers} == {A: 12, B: 88}
    # The reservoir holds early and late slides alike, and no slide twice while others are left out.
    slides = buffers[1].slides
    assert len(slides.unique()) == 88
    assert 25 < (slides < 100).sum() < 63


def test_pseudo_slides():
    before, buffer = restock([], [*offered(B, 3), *offered(A, 30)], 1000)
    rng, source, table = np.random.default_rng(0), ReplaySource(buffer, 12), BufferedRegions([before, buffer], CPU)
    rows = [source.mixed_slide(source.patients[0][0], 8, rng), source.remembered_slide(source.patients[29][0], 8, rng)]
    (mixed, remembered), targets = table.pseudo_slides(np.array(rows))
    assert np.min(rows) >= len(before) == 12
    assert len(mixed.regions.unique()) > 4
    assert targets[0, 0] == pytest.approx(float(mixed.regions.mean()))
    assert (len(remembered), remembered.regions.unique().tolist(), remembered.patches.shape) == (8, [29], (8, 4, 2))


@pytest.mark.parametrize(("steps", "each"), [(1, 1), (4, 16)])
def test_a_replayed_class_has_enough_patients_in_every_round(steps, each):
    replay_sources = {n: ReplaySource(s) for n, s in enumerate(restock([], [*offered(A, 5), *offered(B, 200)], 6600))}
    for seed in range(30):
        replays = replay_schedule(replay_sources, np.array([0.1, 0.9]), steps, each, 5, np.random.default_rng(seed))
        drawn = {replay for step in replays for replay in step}
        assert len(replays) == steps and drawn
        assert not any(0 < sum(replay.label == label for replay in drawn) < 5 for label in replay_sources)


@pytest.mark.parametrize("slides", [5, 16, 37])
def test_every_slide_is_in_every_round(slides):
    steps = list(schedule(slides, 1, Settings(bags_per_step=16), np.random.default_rng(0)))
    assert {index for step in steps for index in step} == set(range(slides))


def statistics(patients, label="LUAD", offset=0.0, slides_of_first=1, **policy):
    generator = torch.Generator().manual_seed(0)
    bags, slides = {}, []
    for patient in range(patients):
        regions = scale_rows(torch.randn(6, 8, generator=generator) + offset)
        bags[f"p{patient}"] = Bag(regions, regions[:, None] + torch.tensor([-0.5, 0.5, -0.5, 0.5])[:, None])
        copies = slides_of_first if patient == 0 else 1
        slides += [slide(f"p{patient}", label, number=n).replace(path=f"p{patient}") for n in range(copies)]
    batch = Batch(number=1, task="nsclc", spec=FeatureSpec(width=8, patches=4), training=slides, validation=())
    return describe(
        batch,
        BagLoader(SimpleNamespace(results=Cache(), bag=lambda path: bags[path.removeprefix("./")])),
        sketch_matrix(8, 0),
        Policy(**policy),
    )


@pytest.mark.parametrize(
    ("patients", "policy", "directions"),
    [
        (19, {}, [0, 0, 0]),
        (29, {}, [2, 2, 5]),
        (20, {"patients_per_direction": 8}, [2, 2, 6]),
    ],
)
def test_the_scatter_is_cut_by_the_number_of_patients(patients, policy, directions):
    found = statistics(patients, **policy)
    assert [len(s.directions) for s in (found.sketch_scatter, found.slide_scatter, found.region_scatter)] == directions


def test_stand_ins_sketches_vary_in_the_ways_that_real_ones_do():
    real, sent = (
        statistics(200, patients_per_direction=1).sketch_scatter.directions,
        statistics(200),
    )
    simulated = simulated_directions([sent], [A], sent.slide_means, [200], sketch_matrix(8, 0))
    assert (real @ simulated.T).square().sum() > 0.8 * (real @ real.T).norm() * (simulated @ simulated.T).norm()


def test_a_patient_counts_once_however_many_slides():
    once, often = statistics(6), statistics(6, slides_of_first=5)
    assert often.patients == (6,)
    torch.testing.assert_close(often.sketch_means, once.sketch_means)
    assert often.region_scatter.remainder == pytest.approx(once.region_scatter.remainder)
    torch.testing.assert_close(often.patch_variance, torch.full((8,), 0.25))


def test_stand_ins_come_from_another_centre_and_look_like_its_slides():
    batches = [statistics(30, offset=2), statistics(30, offset=-2), statistics(30, "LUSC")]
    source = StandIns(
        population_of(["North", "South", "North"], batches, [torch.zeros(1, 3)] * 3, [A, B]), [A, B], "North", CPU
    )
    rng = np.random.default_rng(0)
    assert source.choose([0] * 20 + [1], [], rng) == [1] * 20 + [2]
    assert set(source.choose([], [0] * 50, rng)) == {0, 1}
    bags = source.draw([1] * 200, regions=5, patches=4, generator=torch.Generator().manual_seed(0))
    assert bags[0].patches.shape == (5, 4, 8)
    drawn = torch.stack([bag.regions for bag in bags]).mean((0, 1))
    assert torch.cosine_similarity(drawn, batches[1].slide_means[0], dim=0) > 0.99
