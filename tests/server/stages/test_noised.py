"""Whole federations under noise."""

import pytest
import torch

from fedslide.client.batches.records import Profile
from fedslide.client.cohorts.cache import Cache
from fedslide.client.exchange.site import Site
from fedslide.client.privacy.audit import read_audit
from fedslide.client.privacy.budget import spending
from fedslide.common.bags import Bag, scale_rows
from fedslide.common.exchange import messages
from fedslide.common.exchange.flower_private import from_wire
from fedslide.common.model import Model
from fedslide.common.privacy.accountant import budget_of
from fedslide.common.release.familiarity import distances
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.server.history import lineage, undoing
from fedslide.server.history.records import Activity, Hold, Member, ReleaseNote
from fedslide.server.history.tensors import NoisedSums
from fedslide.server.stages.release_gate import regression
from fedslide.simulations.benchmarks.harness import accuracies
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import KIDNEY, LUNG, QUICK, head_scores, listen, load_cohort, new_federation, teach

SITES = ("North", "South", "West")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    shape = Shape(SITES, patients=45, regions=(3, 6), width=32)
    return load_cohort(generate_cohort(tmp_path_factory.mktemp("cohort"), [LUNG, KIDNEY], shape))


def private(method="statistics", epsilon=8, **changes):
    return new_federation(method, epsilon=epsilon, **changes)


def spent(federation):
    return {site: sum(spending(registry.store).values()) for site, registry in federation.registries.items()}


def choose(federation, site, epsilon):
    store = federation.registries[site].store
    store.put(store.require(Profile).replace(epsilon=epsilon))


def test_the_whole_method_learns_within_the_budget(data):
    federation, (slides, spec) = private("fedslide", rounds=6), data
    asked, replies = listen(federation)
    model = teach(federation, [slide for n, slide in enumerate(slides) if n % 5], spec)
    assert [head.name for head in model.heads] == ["hit", "linear"] and model.privacy.complete
    assert accuracies(model, slides[::5], Cache())[0] > 70
    truth = torch.tensor([model.classes.index(slide.class_name) for slide in slides[::5]])
    for scores in head_scores(model, [federation.cache.bag(slide.path) for slide in slides[::5]]).values():
        assert (scores.argmax(1) == truth).float().mean() > 0.6
    assert all(0.8 < max(spending(r.store).values()) / budget_of(8) <= 1 for r in federation.registries.values())
    assert not federation.store.keys(BatchStatistics) and federation.store.require(NoisedSums, 1).references[0].any()
    collects = (m for m in map(from_wire, asked) if m.metadata.message_type == messages.Collect.message_type)
    assert "embedding gradient" in {messages.unpack(message, messages.Collect).sums[0].kind for message in collects}
    assert not any(slide.patient.encode() in reply for slide in slides[:3] for reply in replies)


def test_a_tiny_budget_still_gives_a_release_and_the_lead_is_told(data):
    federation, told = private("fedslide", 0.05, **QUICK), []
    federation.add(data[0], data[1])
    model = federation.settle(lambda _: told.append(federation.store.require(Activity).warning))
    model.check()
    assert "too few patients" in told[0] and "too few patients" in federation.store.require(ReleaseNote, 1).remark
    assert model.thresholds.least_probability > 1 and not model.calibrated


def test_a_coordinator_that_restarts_asks_nothing_twice(data):
    calm, shaken = private(), private()
    expected = teach(calm, *data, ["nsclc"])

    def crash(number):
        if number == 7:
            raise KeyboardInterrupt

    shaken.add([slide for slide in data[0] if slide.task == "nsclc"], data[1])
    with pytest.raises(KeyboardInterrupt):
        shaken.settle(crash)
    assert shaken.settle().to_bytes() == expected.to_bytes() and spent(shaken) == pytest.approx(spent(calm))


def test_a_site_that_restarts_or_drops_out_costs_one_round(data):
    federation, away = private(), set()

    def trouble(number):
        if number == 5:
            federation.join(federation.registries["North"].store)
        if number == 20:
            away.add("West")

    federation.add(data[0], data[1])
    model = federation.settle(trouble, away)
    assert len(model.batches) == 6 and accuracies(model, data[0], Cache())[0] > 70
    entries = {
        site: sum("noised" in e.kind for e in read_audit(r.store).entries) for site, r in federation.registries.items()
    }
    assert entries["West"] < entries["North"] == entries["South"] - 1
    assert federation.settle().release == 1 and not federation.registries["West"].open_batches()


def corrupting(only_masked=False):
    class BadSite(Site):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            honest = self.gate.noiser.reply

            def reply(request, *others):
                found = honest(request, *others)
                is_hit = request.noise.round >= 3 and (len(request.noise.peers) > 1 or not only_masked)
                return found.replace(words=found.words + 10**12) if is_hit else found

            self.gate.noiser.reply = reply

    return BadSite


def test_an_impossible_total_is_screened_unmasked_and_the_stage_resumes(data):
    federation, rounds = private(), []
    federation.impostors["West"] = corrupting()
    federation.add(data[0], data[1])
    model = federation.settle(rounds.append)
    (hold,) = federation.store.all(Hold)
    assert hold.name == "West" and "impossible" in hold.reason and accuracies(model, data[0], Cache())[0] > 70
    assert len(read_audit(federation.registries["North"].store).entries) < 45


def test_unmasked_repeats_are_capped(data):
    federation = private()
    federation.impostors["West"] = corrupting(only_masked=True)
    federation.add(data[0], data[1])
    assert federation.settle() is None and "again and again" in federation.store.all(Hold)[0].reason
    assert max(spending(federation.registries["North"].store).values()) < 0.5 * budget_of(8)


def test_sites_may_choose_different_budgets_or_none(data):
    federation = private()
    federation.add(data[0], data[1])
    choose(federation, "South", 1)
    choose(federation, "West", None)
    model = federation.settle()
    assert (model.privacy.epsilon, model.privacy.waived_by) == (8, ("West",))
    assert max(spending(federation.registries["South"].store).values()) <= budget_of(1)


def test_when_all_choose_no_noise_the_open_method_starts_over(data):
    federation = private()
    teach(federation, *data, ["nsclc"])
    choose(federation, "North", None)
    assert federation.settle().privacy
    for site in SITES:
        choose(federation, site, None)
    model, expected = federation.settle(), teach(new_federation("statistics"), *data, ["nsclc"])
    assert model.privacy is None and torch.allclose(model.heads[0].weight, expected.heads[0].weight, atol=1e-3)


def test_a_method_that_bounds_no_patient_waits_with_that_reason(data):
    federation = private("adafgrad")
    assert teach(federation, *data, ["nsclc"]) is None
    assert "cannot bound one patient's part" in federation.store.require(Activity).waiting[0].reason


def test_nearest_means_run_under_noise(data):
    assert accuracies(teach(private("simpleshot"), *data), data[0], Cache())[0] > 50


def test_rollback_is_free_and_nothing_is_refunded(data):
    federation = private()
    teach(federation, *data)
    before = spent(federation)
    undoing.roll_back(federation.store, 1)
    model = federation.settle()
    assert model.release == 3 and len(model.classes) == 2 and model.privacy.complete and spent(federation) == before
    assert federation.registries["North"].store.last(Model) == 3


def test_a_withdrawn_site_is_never_used_again_and_rebuilding_is_charged(data):
    federation = private()
    teach(federation, *data, ["nsclc"])
    federation.store.put(federation.store.require(Member, "West").replace(revoked=True), "West")
    undoing.withdraw(federation.store, names := lineage.batches_of(federation.store, "West"))
    before = spent(federation)
    assert federation.settle().release == 1 and spent(federation) == before
    model = teach(federation, *data, ["rcc"])
    assert spent(federation)["West"] == before["West"] and BatchName("West", 1) in model.batches
    undoing.withdraw(federation.store, names, rebuild=True)
    for site in SITES:
        choose(federation, site, 16)
    model = federation.settle()
    assert model.contributors == ("North", "South") and len(model.batches) == 4 and model.privacy.epsilon == 16
    assert accuracies(model, data[0], Cache())[0] > 70


def test_a_batch_that_is_taken_back_in_mid_stage_does_not_call_the_stage_off(data):
    federation = private()
    federation.add(data[0], data[1])
    after = []

    def take_back(number):
        if number == 3:
            for batch in (1, 2):
                federation.registries["West"].take_back(batch)
            after.append(spent(federation)["West"])

    assert federation.settle(take_back).release == 1 and [spent(federation)["West"]] == after


def test_the_gate_allows_for_noise():
    assert regression("nsclc", 14, 0, 60) and not regression("nsclc", 14, 0, 60, noise=3)
    assert regression("nsclc", 30, 0, 60, noise=3)


@pytest.mark.parametrize("holders", [("West",), SITES])
def test_a_batch_whose_site_is_lost_early_is_learned_when_it_is_back(data, holders):
    federation, away = private(), set()
    teach(federation, *data, ["nsclc"])
    federation.add([slide for slide in data[0] if slide.task == "rcc" and slide.site in holders], data[1])
    early = federation.settle(lambda _: away.add("West"), away)
    assert BatchName("West", 2) not in early.batches and len(early.batches) == 2 + len(holders)
    model = federation.settle()
    assert BatchName("West", 2) in model.batches and not federation.registries["West"].open_batches()


def test_choosing_no_noise_after_taking_a_batch_back_comes_to_an_end(data):
    federation = private()
    teach(federation, *data, ["nsclc"])
    federation.registries["North"].take_back(1)
    federation.settle()
    for site in SITES:
        choose(federation, site, None)
    federation.add([slide for slide in data[0] if slide.task == "rcc"], data[1])
    model = federation.settle(lambda _: federation.store.last(ReleaseNote) < 4 or pytest.fail("it does not end"))
    assert model.privacy is None and len(model.batches) == 5


def test_a_class_that_is_added_later_is_learned(data):
    federation, (*early, late) = private(), KIDNEY.classes
    federation.store.put(KIDNEY.replace(classes={label: KIDNEY.classes[label] for label in early}), "rcc")
    federation.add([s for s in data[0] if s.task == "rcc" and (s.label != late or s.site != "West")], data[1])
    assert len(federation.settle().classes) == len(early)
    federation.store.put(KIDNEY, "rcc")
    model = federation.settle()
    assert len(model.batches) == 6 and model.patients[-1] > 10 and not federation.registries["West"].batch(2).slides


def test_a_private_release_is_sure_of_no_noise_and_of_no_other_encoders_features(tmp_path):
    slides, spec = load_cohort(
        generate_cohort(tmp_path, [LUNG], Shape(sites="AB", patients=150, regions=(8, 12), width=48))
    )
    model = teach(new_federation("statistics", epsilon=8), slides, spec, ["nsclc"])
    generator, known = torch.Generator().manual_seed(0), [Cache().bag(slide.path) for slide in slides[::5]]
    rotation = torch.linalg.qr(torch.randn(48, 48, generator=generator)).Q
    rotated = [Bag(bag.regions @ rotation) for bag in known]
    noise = [Bag(scale_rows(torch.randn(10, 48, generator=generator))) for _ in range(50)]

    def unfamiliar(bags):
        return float((distances(model.shapes, bags) >= model.thresholds.greatest_distance).float().mean())

    assert unfamiliar(rotated) == unfamiliar(noise) == 1
    assert unfamiliar(known) < 0.1
