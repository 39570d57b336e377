"""The promise, against a coordinator that asks what it likes of sites that it has set up itself."""

import math
import shutil
import sqlite3

import h5py
import numpy as np
import pytest
import torch
from flwr.app import Message

from fedslide import InputError
from fedslide.client.batches.records import Batch, Profile, Trouble
from fedslide.client.cohorts.cache import Cache
from fedslide.client.exchange.app import build_client_app
from fedslide.client.exchange.site import Site
from fedslide.client.privacy import budget
from fedslide.client.privacy.audit import read_audit
from fedslide.client.privacy.standing import epsilon_spent
from fedslide.common.daemon.counter import find_counter
from fedslide.common.daemon.identity import fingerprint, new_key, public_key_of
from fedslide.common.exchange import messages
from fedslide.common.exchange.flower_private import from_wire, set_identity, to_wire
from fedslide.common.exchange.joining import Catalogue
from fedslide.common.exchange.messages import Fault
from fedslide.common.methods.table import METHODS
from fedslide.common.privacy.accountant import budget_of
from fedslide.common.privacy.clipping import clipped_total
from fedslide.common.privacy.masks import GRID, MaskKey, Peer
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.gradients import LinearGradient, Whitening
from fedslide.common.sums.protocol import Over, Sum
from fedslide.common.sums.references import Distances
from fedslide.common.sums.residuals import Products, Residuals
from fedslide.common.sums.statistics import CohortStatistics
from fedslide.common.sums.table import SUMS
from fedslide.common.sums.validation import FusionScores, Histograms
from fedslide.common.tasks.task import ClassName
from fedslide.server.stages.noised.totals import added_up
from fedslide.simulations.federations.grid import context_of
from helpers import CPU, KIDNEY, LUNG, QUICK, listen, new_federation, teach

CLASSES = tuple(ClassName(task.name, label) for task in (LUNG, KIDNEY) for label in task.classes)
COUNTING = Residuals(groups=(0,) * len(CLASSES), origins=torch.zeros(1, 32))


class Hospital:
    """A site with a store on the disk, the operating system's noise, and a counter outside."""

    def __init__(self, folder, name, slides, spec, **policy):
        set_identity(1, 1)
        self.name, self.identity, self.path = name, new_key(), folder / f"{name}.db"
        Store(self.path).put(Profile(name=name, **policy))
        self.start()
        self.offer(slides, spec)

    def start(self):
        self.store = Store(self.path)
        self.site = Site(self.store, METHODS, Cache(), CPU, self.identity)
        self.app = build_client_app(self.site)

    def offer(self, slides, spec):
        for task in {slide.task for slide in slides}:
            self.site.registry.add(task, [slide for slide in slides if slide.task == task], spec)
        return self.ask(messages.Poll(catalogue=Catalogue(tasks=(LUNG, KIDNEY), spec=spec)), messages.Announcement)

    def ask(self, request, kind=messages.Masked):
        message = from_wire(to_wire(Message(messages.pack(request), 2, request.message_type), "1"))
        reply = self.app(message, context_of(2))
        return Fault(reply.error.code) if reply.has_error() else messages.unpack(reply, kind)

    @property
    def peer(self):
        signed = self.ask(messages.KeyQuery(), messages.Key).signed
        return Peer(name=self.name, identity=public_key_of(self.identity), **dict(signed))

    @property
    def spent(self):
        return epsilon_spent(self.store, self.identity)


def request(peers, wanted=COUNTING, deviation=2.0, fraction=1.0, stage=1, classes=CLASSES, **fields):
    batches = tuple(BatchName(peer.name, number) for peer in peers for number in range(1, 5))
    noise = messages.Noise(
        stage=stage, deviation=deviation, fractions=(fraction,) * len(batches), classes=classes, peers=tuple(peers)
    )
    return messages.Collect(sums=(wanted,), batches=batches, noise=noise, **fields)


@pytest.fixture
def hospitals(tmp_path, slides_and_spec):
    slides, spec = slides_and_spec
    return [
        Hospital(tmp_path, name, [s for s in slides if s.site == name], spec) for name in ("North", "South", "West")
    ]


@pytest.fixture(scope="module")
def every_request(slides_and_spec):
    """The last of each kind in a private federation's life, and one of each bounded kind that it never asks."""
    federation = new_federation(epsilon=8, **QUICK)
    asked, _ = listen(federation)
    model = teach(federation, *slides_and_spec)
    collects = (m for m in map(from_wire, asked) if m.metadata.message_type == messages.Collect.message_type)
    found = {r.sums[0].kind: r for r in (messages.unpack(message, messages.Collect) for message in collects)}
    grid = FusionScores(shares=torch.tensor([[0.5, 0.5]]), temperatures=torch.ones(2))
    for wanted in (Distances(), Histograms(), grid):
        found[wanted.kind] = found["verdicts"].replace(sums=(wanted,), candidate=model)
    return found


def noiseless(hospital, asked, monkeypatch):
    monkeypatch.setattr("fedslide.client.privacy.noising.standard_normal", lambda _, count: np.zeros(count))
    return hospital.ask(asked).words * GRID * asked.noise.deviation


@pytest.mark.parametrize("kind", [kind for kind, declared in SUMS.items() if issubclass(declared, Sum)])
def test_one_extreme_patient_moves_a_sum_by_no_more_than_its_bound(
    tmp_path, slides_and_spec, every_request, monkeypatch, kind
):
    (slides, spec), asked, rng = slides_and_spec, every_request[kind], np.random.default_rng(0)
    (wanted,), extreme = asked.sums, []
    for number in range(40):
        with h5py.File(path := tmp_path / f"{number}.h5", "w") as file:
            file["features"] = 1e4 * np.eye(32)[[number % 2] * (1 + number)] + rng.normal(size=32)
        task, label = CLASSES[number % 5 if number % 4 == 0 else 3]
        extreme.append(slides[0].replace(slide_id=str(number), patient="X", task=task, label=label, path=str(path)))
    extreme = [slide.replace(validation=wanted.over == Over.VALIDATION) for slide in extreme]
    totals = []
    for name, own in (("without", slides[::3]), ("with", [*slides[::3], *extreme])):
        hospital = Hospital(tmp_path, name, own, spec, epsilon=100)
        again = request(
            [hospital.peer], wanted, wanted.bound / 5, classes=asked.noise.classes, candidate=asked.candidate
        )
        totals.append(noiseless(hospital, again, monkeypatch))
    assert 0.001 * wanted.bound < (totals[1] - totals[0]).norm() <= 1.001 * wanted.bound


def test_a_term_that_is_not_finite_adds_nothing_and_a_long_one_is_cut():
    left, right = torch.ones(4, 1), torch.tensor([[3.0, 4], [0.3, 0.4], [math.nan, 1], [math.inf, 0]])
    total, lengths = clipped_total([(left, right)], torch.arange(4), torch.ones(4).double(), torch.ones(4).double())
    assert total.tolist() == pytest.approx([0.9, 1.2]) and lengths.tolist() == pytest.approx([1, 0.5, 0, 0])


def test_a_total_has_the_stated_noise_and_a_sites_own_part_shows_nothing(hospitals):
    peers = [hospital.peer for hospital in hospitals]
    noise = []
    for stage in range(1, 21):
        asked = request(peers, Products(means=torch.zeros(len(CLASSES), 32)), fraction=0, stage=stage)
        replies = {hospital.name: hospital.ask(asked) for hospital in hospitals}
        noise.append((total := added_up(asked, replies)).values)
    assert total.noise == pytest.approx(2 * math.sqrt(3 / 2))
    assert float(torch.stack(noise).std()) == pytest.approx(total.noise, rel=0.03)
    assert float(replies["North"].words.double().std()) == pytest.approx(2**64 / math.sqrt(12), rel=0.1)


def test_nothing_leaves_without_noise(hospitals, slides_and_spec):
    north, spec = hospitals[0], slides_and_spec[1]
    assert all(not offer.patients and not offer.policy for offer in north.offer([], spec).offers)
    for wanted in (CohortStatistics(sketch_matrix=torch.zeros(32, 0)), COUNTING):
        assert north.ask(messages.Collect(sums=(wanted,), batches=(BatchName("North", 1),))) == Fault.NEEDS_NOISE
    assert north.ask(request([north.peer], CohortStatistics(sketch_matrix=torch.zeros(32, 0)))) == Fault.UNUSABLE


def test_no_size_or_refusal_depends_on_who_is_there(tmp_path, own_cohort, slides_and_spec):
    slides, spec = slides_and_spec
    lung = [s.replace(path=str(own_cohort / "features" / f"{s.slide_id}.h5")) for s in slides if s.task == "nsclc"]
    cohorts = {"many": lung[1:], "lone": [lung[1].replace(validation=True)], "lost": lung[:9]}
    (own_cohort / "features" / f"{lung[0].slide_id}.h5").write_bytes(b"damaged")
    seen = set()
    for name, own in cohorts.items():
        hospital = Hospital(tmp_path, name, [s.replace(validation=s.validation or False) for s in own], spec)
        malformed = COUNTING.replace(origins=torch.zeros(1, 31))
        replies = [hospital.ask(request([hospital.peer], wanted)) for wanted in (COUNTING, malformed)]
        seen.add((len(hospital.offer([], spec).to_bytes()), len(replies[0].to_bytes()), replies[1]))
    assert len(seen) == 1 and "1 bags cannot be read" in hospital.store.require(Trouble, "bags").text


def test_asking_again_gives_the_same_bytes_for_nothing_even_after_a_restart(hospitals):
    north, asked = hospitals[0], request([hospital.peer for hospital in hospitals], fraction=0.1)
    first, spent = north.ask(asked).to_bytes(), north.spent
    assert north.ask(asked).to_bytes() == first
    north.start()
    assert north.ask(asked).to_bytes() == first and north.spent == spent > 0
    assert north.ask(asked.replace(noise=asked.noise.replace(stage=2))) == Fault.STALE_KEY


def test_a_request_whose_reply_was_forgotten_is_never_answered_afresh_under_the_same_masks(hospitals):
    north, peers = hospitals[0], [hospital.peer for hospital in hospitals]
    for stage in range(1, 70):
        north.ask(request(peers, fraction=0, stage=stage))
    assert north.ask(request(peers, fraction=0)) == Fault.STALE_KEY


def test_however_often_and_sharply_it_is_asked_a_patient_gives_no_more_than_the_budget(
    tmp_path, slides_and_spec, monkeypatch
):
    slides, spec = slides_and_spec
    # One person: under two tasks, with slides that come later, and then taken back and added under another id.
    own = [slide.replace(patient="X", validation=False) for slide in (*slides[:2], *slides[-2:])]
    hospital, learned = Hospital(tmp_path, "North", own[:3], spec), 0.0
    for stage, deviation in enumerate([1e-6, 0.01, 1, 3, 0.1, 1e-3] * 4, 1):
        if stage == 8:
            assert len(hospital.offer(own[3:], spec).offers) == 3
        if stage == 16:
            for number in (1, 2, 3):
                hospital.site.registry.take_back(number)
            assert hospital.offer([slide.replace(patient="Y") for slide in own[:1]], spec).offers
        asked = request([hospital.peer], deviation=deviation, fraction=0.2, stage=stage)
        learned += float((noiseless(hospital, asked, monkeypatch) / deviation).square().sum())
    assert 0.6 * budget_of(8) < learned <= budget_of(8) and 7.8 < hospital.spent <= 8


def test_telling_sites_different_things_leaves_their_masks_on(hospitals):
    peers = [hospital.peer for hospital in hospitals]
    asked = request(peers)
    # The other two are to add no patients, and hardly any noise.
    others = request(peers, deviation=1e-6, fraction=0)
    replies = {hospital.name: hospital.ask(asked if hospital is hospitals[0] else others) for hospital in hospitals}
    assert added_up(asked, replies).values.abs().median() > 1e12


def invented(count):
    identities = [new_key() for _ in range(count)]
    return [
        Peer(name=f"n{n}", identity=public_key_of(key), **dict(MaskKey(key).signed)) for n, key in enumerate(identities)
    ]


def test_invented_peers_take_no_noise_from_a_site_that_pinned_its_own(hospitals):
    north, real = hospitals[0], [hospital.peer for hospital in hospitals]
    assert north.ask(request([real[0], *invented(30)], fraction=0)).noise_share == 1 / 8
    north.store.put(north.store.require(Profile).replace(pinned=tuple(fingerprint(p.identity) for p in real[1:])))
    assert north.ask(request([real[0], *invented(30)], fraction=0)).noise_share == 1
    assert north.ask(request([*real, *invented(30)], fraction=0)).noise_share == 7 / 8
    assert north.ask(request(real, fraction=0)).noise_share == 1 / 2
    impostor = invented(1)[0].replace(identity=real[1].identity)
    assert north.ask(request([real[0], impostor, real[2]])) == Fault.UNUSABLE
    assert north.ask(request([*real, real[1].replace(name="again")])) == Fault.UNUSABLE


def test_no_bytes_leave_uncharged_wherever_the_site_dies(hospitals, monkeypatch):
    north, put, outcomes = hospitals[0], Store.put, set()
    north.ask(request([north.peer], fraction=0))
    for stage in range(1, 14):
        asked, writes = request([north.peer], fraction=0.05, stage=stage), iter(range(1, 99))
        before, entries = north.spent, len(read_audit(north.store).entries)

        def failing(store, *arguments, writes=writes, stage=stage):
            if next(writes) == stage:
                raise sqlite3.OperationalError("disk I/O error")
            put(store, *arguments)

        with monkeypatch.context() as patched:
            patched.setattr(Store, "put", failing)
            left = isinstance(north.ask(asked), messages.Masked)
        north.start()
        assert (north.spent > before, len(read_audit(north.store).entries)) == (left, entries + left)
        outcomes.add(left)
    assert outcomes == {True, False}


def test_an_old_copy_of_the_folder_does_not_refill_a_budget(hospitals, tmp_path, monkeypatch):
    north = hospitals[0]
    north.ask(request([north.peer], fraction=0.01))
    north.store.copy_to(tmp_path / "copy.db")
    north.ask(request([north.peer], deviation=0.01))
    north.path = tmp_path / "copy.db"
    north.start()
    assert north.spent == 8
    assert noiseless(north, request([north.peer], deviation=0.01, stage=2), monkeypatch).norm() < 1e-4

    counter = find_counter(north.store, public_key_of(north.identity))
    assert not any(slide.patient.encode() in counter.read_bytes() for slide in north.store.require(Batch, 1).slides)
    shutil.move(counter, tmp_path / "elsewhere.db")
    north.start()
    assert north.ask(request([north.peer], stage=3)) == Fault.SITE
    with pytest.raises(InputError, match="--new-counter"):
        budget.open_counter(north.store, north.identity)


def test_no_request_fails_only_where_a_class_or_a_number_of_patients_is(tmp_path, slides_and_spec):
    slides, spec = slides_and_spec
    first, second = ([s.replace(validation=False) for s in slides if s.class_name == name] for name in CLASSES[:2])
    identity = Whitening(directions=torch.zeros(0, 32), gains=torch.zeros(0), rest=1)
    gradient = LinearGradient(
        weight=torch.zeros(len(CLASSES), 32), bias=torch.zeros(len(CLASSES)), centre=torch.zeros(32), whitening=identity
    )
    crafted = [COUNTING.replace(groups=(0,)), *(gradient.replace(centre=torch.zeros(n, 32)) for n in range(2, 9))]
    seen = set()
    for name, own in {"without": first[:3], "with": [*first[:3], second[0]]}.items():
        hospital = Hospital(tmp_path, name, own, spec)
        replies = [hospital.ask(request([hospital.peer], wanted)) for wanted in (gradient, *crafted)]
        hospital.offer([], spec.replace(width=8))
        narrow = Residuals(groups=(0,), origins=torch.zeros(1, 8))
        replies.append(hospital.ask(request([hospital.peer], narrow, classes=CLASSES[1:2])))
        seen.add(tuple(isinstance(reply, Fault) for reply in replies))
    assert seen == {(False, *[True] * len(crafted), False)}


def test_offers_do_not_tell_which_labels_a_site_has(tmp_path, slides_and_spec):
    slides, spec = slides_and_spec
    first, second = ([s for s in slides if s.class_name == name] for name in CLASSES[:2])
    only_second = LUNG.replace(classes={CLASSES[1].label: LUNG.classes[CLASSES[1].label]})
    seen = set()
    for name, own in {"without": first[:3], "with": [*first[:3], second[0]]}.items():
        hospital, told = Hospital(tmp_path, name, own, spec), []
        for number, tasks in enumerate([(only_second,), (only_second,), (), (LUNG,), (LUNG,)], 1):
            poll = messages.Poll(catalogue=Catalogue(tasks=tasks, spec=spec), start_over=(number,) * (number < 4))
            reply = hospital.ask(poll, messages.Announcement)
            told.append((tuple(offer.number for offer in reply.offers), reply.taken_back, reply.unknown_tasks))
        assert len(hospital.site.registry.batched()) == len(own)
        seen.add(tuple(told))
    assert len(seen) == 1
