"""The two sides, when messages are wrong or do not come."""

from itertools import count

import h5py
import numpy as np
import pytest
import torch

from fedslide.client.batches.records import Notices, Seal
from fedslide.client.batches.withheld import withheld
from fedslide.client.exchange.site import Site, TakenBackError
from fedslide.common.exchange import messages
from fedslide.common.exchange.joining import Catalogue
from fedslide.common.model import Model
from fedslide.common.runtime import limits
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.protocol import Subtotal
from fedslide.server.exchange.messenger import Connection, Messenger, SitesLostError
from fedslide.server.history.records import Activity, Hold, ReleaseNote, Stage, Timing, Vouched
from fedslide.server.scheduling import coordinator
from fedslide.simulations.federations.bad_sites import BAD_SITES, spoiling
from helpers import QUICK, load_cohort, new_federation, teach

POLL = {"North": messages.Poll(catalogue=Catalogue())}


SPOILERS = {
    "the change is not finite": BAD_SITES["NaN"],
    "the change has the wrong type or shape": BAD_SITES["wrong shapes"],
    "times what its training could give": BAD_SITES["hundredfold updates"],
    "too small for the patients that it counts": BAD_SITES["false counts"],
    "counts are not those announced": spoiling(statistics=lambda batch: batch.replace(patients=(10**9, -1))),
    "class mean has the wrong": spoiling(statistics=lambda batch: batch.replace(slide_means=torch.ones(1))),
    "cannot be those of any bags": spoiling(statistics=lambda batch: batch.replace(slide_means=2 * batch.slide_means)),
    "its means and scatter": spoiling(
        statistics=lambda batch: batch.replace(sketch_scatter=batch.sketch_scatter.replace(remainder=1e30))
    ),
    "Subtotals: it is malformed": spoiling(statistics=lambda batch: batch.replace(mean_noise=1e200)),
    "it is malformed": spoiling(statistics=lambda batch: Subtotal(total=batch.slide_means)),
    "references are impossible": spoiling(references=lambda own: own.replace(total=2 * own.total)),
    "histograms are impossible": spoiling(histograms=lambda own: own.replace(total=-own.total)),
    "more validation patients": spoiling(scores=lambda own: own.replace(patients=1000)),
}


@pytest.fixture(scope="module")
def without_west(slides_and_spec):
    slides, spec = slides_and_spec
    return teach(new_federation(**QUICK), [slide for slide in slides if slide.site != "West"], spec, ["nsclc"])


@pytest.mark.parametrize("complaint", SPOILERS)
def test_a_bad_site_is_set_aside_and_leaves_no_trace(slides_and_spec, without_west, complaint):
    federation = new_federation(**QUICK)
    federation.impostors["West"] = SPOILERS[complaint]
    assert teach(federation, *slides_and_spec, ["nsclc"]).to_bytes() == without_west.to_bytes()
    (hold,) = federation.store.all(Hold)
    assert hold.name == "West" and complaint in hold.reason
    assert complaint in federation.registries["West"].store.require(Notices).texts[0]


@pytest.mark.parametrize(("change", "is_held"), [("stain", False), ("order", True)])
def test_an_unusual_stain_gets_in_and_another_encoder_does_not(own_cohort, change, is_held):
    slides, spec = load_cohort(own_cohort)
    stain = np.random.default_rng(0).normal(size=32)  # Four times the usual difference between sites.
    for slide in slides:
        with h5py.File(slide.path, "r+") as file:
            rows = file["features"][()] + np.linspace(-2, 2, 32)
            changed = 1.3 * rows + stain if change == "stain" else rows[:, ::-1]
            file["features"][...] = changed if slide.site == "West" else rows
    federation = new_federation("statistics")
    assert len(teach(federation, slides, spec, ["nsclc"]).batches) == 3 - is_held
    if is_held:
        assert "another encoder" in federation.store.require(Hold, "West").reason
        federation.store.delete(Hold, "West")
        federation.store.put(Vouched(), "West/1")
        assert len(federation.settle().batches) == 3


def with_sum(kind, spoil):
    return messages.Collect, lambda r: r.replace(sums=tuple(spoil(s) if s.kind == kind else s for s in r.sums))


BAD_REQUESTS = {
    "not finite": with_sum("change", lambda wanted: wanted.replace(weights=wanted.weights * torch.inf)),
    "weights do not fit": with_sum("change", lambda wanted: wanted.replace(weights=wanted.weights[1:])),
    "unit length": with_sum("statistics", lambda wanted: wanted.replace(sketch_matrix=9 * wanted.sketch_matrix)),
    "not installed": (messages.TrainingPlan, lambda request: request.replace(method="os.system")),
    "over this site's limit": (
        messages.TrainingPlan,
        lambda r: r.replace(settings=r.settings.replace(min_steps=10**9)),
    ),
    "do not fit one another": (messages.Release, lambda r: r.replace(model=r.model.replace(patients=(1,)))),
}


@pytest.mark.parametrize("complaint", BAD_REQUESTS)
def test_a_site_refuses_a_bad_request(slides_and_spec, monkeypatch, caplog, complaint):
    kind, spoil = BAD_REQUESTS[complaint]
    monkeypatch.setattr(
        "fedslide.server.exchange.messenger.pack", lambda r: messages.pack(spoil(r) if isinstance(r, kind) else r)
    )
    federation = new_federation(**QUICK)
    with pytest.raises(SitesLostError, match="North found the coordinator's message unusable"):
        teach(
            federation, [slide for slide in slides_and_spec[0] if slide.site == "North"], slides_and_spec[1], ["nsclc"]
        )
    assert complaint in caplog.text and not federation.registries["North"].store.last(Model)


def test_a_message_over_the_limit_is_refused(monkeypatch):
    message = type("Message", (), {"content": messages.pack(Subtotal(total=torch.zeros(1 << 19)))})
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="over the limit of 1 MB"):
        messages.unpack(message, Subtotal)


def test_a_batch_of_other_features_waits_with_its_reason(slides_and_spec):
    slides, spec = slides_and_spec
    federation = new_federation(**QUICK)
    federation.add([slide for slide in slides if slide.site == "North"], spec)
    federation.add([slide for slide in slides if slide.site == "West"], spec.replace(encoder="other"))
    told = []
    model = federation.settle(lambda _: told.extend(federation.store.require(Activity).waiting))
    assert {batch.site for batch in model.batches} == {"North"}
    assert "encoder other where undeclared" in told[0].reason
    assert "encoder other where undeclared" in withheld(federation.registries["West"])[0].reason


def test_a_stage_goes_on_from_its_last_round_without_a_site_whose_batch_then_waits(slides_and_spec):
    slides, spec = slides_and_spec
    federation, away, rounds = new_federation(rounds=3, min_steps=1), set(), []
    federation.add([s for s in slides if s.task == "rcc" and (s.label != "CHRCC" or s.site == "West")], spec)
    first = federation.settle(lambda number: (rounds.append(number), away.add("West")), away)
    assert rounds == [1, 2, 3] and [name.label for name in first.classes] == ["CCRCC", "PRCC"]
    assert {name.site for name in first.batches} == {"North", "South"} and "West" in first.contributors
    assert BatchName("West", 1) in federation.store.require(ReleaseNote, 1).reached_by
    assert not federation.registries["West"].store.has(Seal, 1)
    second = federation.settle()
    assert (second.release, len(second.batches), len(second.classes)) == (2, 3, 3)
    assert sum(second.patients) == sum(len(registry.batch(1).training) for registry in federation.registries.values())


def test_without_a_quorum_a_stage_waits(slides_and_spec, monkeypatch):
    slides, spec = slides_and_spec
    federation, away, told = new_federation(**QUICK), set(), []
    federation.store.put(Timing(gather_seconds=0, patience_seconds=1e-9, quorum=0.5))
    federation.add([slide for slide in slides if slide.task == "nsclc"], spec)
    go_on = coordinator.Coordinator._go_on_without

    def then_they_return(*arguments):
        go_on(*arguments)
        told.extend(federation.store.require(Activity).waiting)
        away.clear()

    monkeypatch.setattr(coordinator.Coordinator, "_go_on_without", then_they_return)
    model = federation.settle(lambda number: number == 1 and away.update(["South", "West"]), away)
    assert "no quorum" in told[0].reason and (model.release, len(model.batches)) == (1, 3)


def test_a_stage_that_can_never_have_a_quorum_is_planned_again(slides_and_spec):
    slides, spec = slides_and_spec
    federation, away = new_federation(**QUICK), {"West"}
    teach(federation, slides, spec, ["nsclc"])
    federation.store.put(Timing(gather_seconds=0, patience_seconds=1e-9, quorum=0.5))
    federation.add([slide for slide in slides if (slide.task, slide.site) == ("rcc", "North")], spec)
    model = federation.settle(lambda _: (away.clear(), away.add("South")), away)
    assert (model.release, federation.store.require(Stage, 2).sites) == (2, ("North", "West"))


def test_a_site_cannot_call_a_stage_off_for_ever(slides_and_spec):
    class Stubborn(Site):
        def collect(self, request):
            raise TakenBackError

    federation = new_federation("statistics")
    federation.impostors["West"] = Stubborn
    with pytest.raises(SitesLostError, match="West has called one stage off twice"):
        teach(federation, *slides_and_spec, ["nsclc"])
    assert len(federation.store.require(Model, 1).batches) == 2


def test_a_repeated_request_is_worked_on_once(slides_and_spec):
    rounds = []
    federation = new_federation(**QUICK)
    federation.impostors["West"] = spoiling(change=lambda reply: rounds.append(reply) or reply)
    deliver = federation.grid.deliver
    federation.grid.deliver = lambda request: deliver(request) and deliver(request)
    assert teach(federation, *slides_and_spec, ["nsclc"]).release == 1 and len(rounds) == QUICK["rounds"]


def test_a_failure_that_passes_changes_nothing(slides_and_spec, model_file):
    failures = [OSError("No space left on device")]

    class FullDisk(Site):
        def collect(self, request):
            if failures and getattr(request.sums[0], "round", 0) == 2:
                raise failures.pop()
            return super().collect(request)

    federation = new_federation(**QUICK)
    federation.impostors["South"] = FullDisk
    federation.store.put(Timing(gather_seconds=0))
    assert teach(federation, *slides_and_spec).to_bytes() == model_file.read_bytes() and not failures


@pytest.mark.parametrize(("roster", "complaint"), [({"North": None}, "was away"), ({}, "was revoked")])
def test_a_site_that_stays_away_is_given_up(roster, complaint):
    federation = new_federation()
    federation.store.put(Timing(patience_seconds=0.1))
    with pytest.raises(SitesLostError, match=complaint):
        Messenger(federation.grid, lambda: roster, federation.store).ask(POLL, messages.Announcement)


def test_a_restarted_site_is_asked_again(slides_and_spec):
    federation = new_federation()
    federation.add(slides_and_spec[0][:1], slides_and_spec[1])
    push, pushes, starts = federation.grid.push_messages, [], iter("aaab")

    def lose_the_first(outgoing):
        pushes.append(outgoing)
        return push(outgoing) if len(pushes) > 1 else ["lost"]

    federation.grid.push_messages = lose_the_first
    messenger = Messenger(federation.grid, lambda: {"North": Connection(2, next(starts))}, federation.store)
    assert list(messenger.ask(POLL, messages.Announcement)) == ["North"]
    assert len(pushes) == 2


def test_a_site_that_keeps_crashing_on_a_request_is_given_up():
    federation, starts = new_federation(), map(str, count())
    federation.grid.push_messages = lambda _: ["lost"]
    messenger = Messenger(federation.grid, lambda: {"North": Connection(2, next(starts))}, federation.store)
    with pytest.raises(SitesLostError, match="restarted again and again"):
        messenger.ask(POLL, messages.Announcement)


def test_a_late_answer_is_collected_and_counted_until_then(slides_and_spec, monkeypatch):
    federation = new_federation(**QUICK)
    federation.add([slide for slide in slides_and_spec[0] if slide.site == "North"], slides_and_spec[1])
    messenger = Messenger(federation.grid, lambda: {"North": Connection(2, "")}, federation.store)
    with monkeypatch.context() as patch:
        patch.setattr(federation.grid, "pull_messages", lambda _: [])
        assert messenger.canvass(POLL, messages.Announcement, 0.1).lost and messenger.stranded_bytes
    assert messenger.canvass(POLL, messages.Announcement, 5).replies
    assert not messenger.stranded_bytes and not federation.grid._replies
