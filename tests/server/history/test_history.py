"""The release gate, rollback, withdrawal and restoring from a copy."""

import pytest
import torch

from fedslide import InputError
from fedslide.client.batches.records import Notices, Seal
from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.model import Model
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.protocol import Subtotal
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.common.sums.validation import Histograms
from fedslide.server.history import lineage, undoing
from fedslide.server.history.records import Hold, Member, ReleaseNote
from fedslide.server.history.tensors import References
from fedslide.server.stages.release_gate import regressions
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import LUNG, QUICK, load_cohort, new_federation, teach


def tally(task, patients, lost, gained):
    return Subtotal(
        task=task,
        patients=patients,
        total=torch.cat([torch.zeros(Histograms().shape)[2:], torch.tensor([lost, gained])]),
    )


def test_the_gate_by_hand():
    assert regressions([tally("a", 30, 6, 0), tally("a", 30, 4, 0)]) == [
        "on a it lost 10 and gained 0 of 60 validation patients"
    ]
    # Within chance; too small a share to matter; and groups that mix tasks.
    assert regressions([tally("a", 60, 14, 3), tally("b", 1000, 40, 0), tally(None, 60, 60, 0)]) == []


def site_models(federation):
    return {
        site: registry.store.require(Model, registry.store.last(Model)).to_bytes()
        for site, registry in federation.registries.items()
    }


def test_a_worse_candidate_is_held_back_and_seals_nothing(tmp_path):
    generate_cohort(tmp_path, [LUNG], Shape(sites="ABCDE", patients=100, regions=(3, 5), width=48))
    slides, spec = load_cohort(tmp_path)
    federation, other = new_federation("statistics"), {"LUAD": "LUSC", "LUSC": "LUAD"}
    good = teach(federation, [slide for slide in slides if slide.site in "AB"], spec, ["nsclc"])
    # One site with more patients than the others has its two labels the wrong way round, and withholds its own scores.
    swapped = [s.replace(site="C", label=other[s.label], validation=False) for s in slides if s.site in "CDE"]
    assert teach(federation, swapped, spec, ["nsclc"]).to_bytes() == good.to_bytes()
    assert "on nsclc it lost" in federation.store.require(Hold, "C/1").reason
    assert "held back" in federation.registries["C"].store.require(Notices).texts[0]
    assert not federation.registries["C"].store.has(Seal, 1)

    federation.registries["C"].take_back(1)
    mended = teach(federation, [slide.replace(label=other[slide.label]) for slide in swapped], spec, ["nsclc"])
    assert list(map(str, mended.batches)) == ["A/1", "B/1", "C/2"] and not federation.store.all(Hold)


def test_rollback_and_its_undoing(slides_and_spec):
    federation = new_federation(**QUICK)
    second, store = teach(federation, *slides_and_spec), federation.store
    first, north = store.require(Model, 1), federation.registries["North"].store
    assert undoing.roll_back(store, 1) == 3
    third = federation.settle()
    assert third.replace(release=1).to_bytes() == first.to_bytes()
    assert set(site_models(federation).values()) == {third.to_bytes()}
    assert {buffer.name.task for buffer in north.all(ClassBuffer)} == {"nsclc"} and not north.has(Seal, 2)
    assert [hold.name for hold in store.all(Hold)] == ["North/2", "South/2", "West/2"]

    statistics = store.digest(BatchStatistics, "West/2")
    store.delete(Hold, "West/2")
    assert len(federation.settle().batches) == 4 and store.digest(BatchStatistics, "West/2") == statistics
    undoing.roll_back(store, 2)
    assert federation.settle().replace(release=2).to_bytes() == second.to_bytes()
    assert north.has(Seal, 2) and not store.all(Hold)
    with pytest.raises(InputError, match="no release 9"):
        undoing.roll_back(store, 9)


def with_west_from_the_second_stage(slides, spec, west):
    federation = new_federation(**QUICK)
    teach(federation, [slide for slide in slides if slide.site != "West"], spec, ["nsclc"])
    federation.add(west, spec)
    teach(federation, [slide for slide in slides if slide.site != "West"], spec, ["rcc"])
    return federation


def test_after_a_withdrawal_nothing_depends_on_what_the_site_sent(slides_and_spec):
    slides, spec = slides_and_spec
    west, found = [slide for slide in slides if slide.site == "West"], []
    for sent in (west, west[::2]):
        federation = with_west_from_the_second_stage(slides, spec, sent)
        store, names = federation.store, lineage.batches_of(federation.store, "West")
        undoing.withdraw(store, names)
        model = federation.settle(away=["West"])
        # A further stage draws on the buffers and references too.
        federation.add([slide.replace(site="East") for slide in west if slide.task == "rcc"], spec)
        found.append((store.digest(Model, 2), model.to_bytes(), federation.settle(away=["West"]).to_bytes()))
    assert found[0][0] != found[1][0] and found[0][1:] == found[1][1:]

    never = teach(new_federation("statistics"), [slide for slide in slides if slide.site != "West"], spec)
    assert model.heads[-1].to_bytes() == never.heads[-1].to_bytes()
    assert (model.release, model.contributors, store.require(ReleaseNote, 3).parent) == (3, ("North", "South"), 1)
    assert len(names) == 2 and not any(store.has(kind, str(n)) for n in names for kind in (BatchStatistics, References))
    assert federation.registries["North"].store.keys(Model) == [1, 3, 4]
    with pytest.raises(InputError, match="West/1, West/2, which was withdrawn"):
        undoing.roll_back(store, 2)


def test_a_withdrawal_ends_the_running_stage_and_keeps_an_absent_sites_statistics(slides_and_spec):
    slides, spec = slides_and_spec
    federation = new_federation(**QUICK)
    teach(federation, slides, spec, ["nsclc"])
    federation.add([slide for slide in slides if slide.task == "rcc" and slide.site != "South"], spec)
    names = [BatchName("West", 1), BatchName("West", 2)]
    model = federation.settle(
        lambda _: lineage.withdrawn(federation.store) or undoing.withdraw(federation.store, names), ["South"]
    )
    assert list(map(str, federation.store.require(Model, 2).batches)) == ["North/1", "South/1"]
    assert list(map(str, model.batches)) == ["North/1", "North/2", "South/1"] and model.contributors == ("North",)


def test_a_site_that_sealed_its_batch_under_a_withdrawn_release_takes_part(slides_and_spec):
    slides, spec = slides_and_spec
    federation, away = new_federation(**QUICK), set()
    federation.add([slide for slide in slides if (slide.task, slide.site) == ("nsclc", "North")], spec)
    federation.overhear(lambda _, request, __: b"histograms" in request and away.add("North"))
    federation.settle(away=away)
    federation.add([slide for slide in slides if slide.task == "nsclc" and slide.site != "North"], spec)
    federation.settle(away=["North"])
    federation.settle()
    assert federation.registries["North"].store.require(Seal, 1).release == 2
    undoing.withdraw(federation.store, [BatchName("West", 1)])
    assert len(federation.settle().batches) == 2 and federation.registries["North"].store.all(ClassBuffer)


def test_a_site_that_missed_a_withdrawal_sends_its_references_again(slides_and_spec):
    slides, spec = slides_and_spec
    federation = new_federation(**QUICK)
    teach(federation, slides, spec, ["nsclc"])
    undoing.withdraw(federation.store, [BatchName("North", 1)])
    federation.settle(away=["West"])
    assert federation.store.require(References, "West/1").release == 1
    teach(federation, [slide for slide in slides if slide.site == "South"], spec, ["rcc"])
    assert federation.store.require(References, "West/1").release == 3
    assert federation.registries["West"].store.require(Seal, 1).release == 3


def test_a_site_takes_a_batch_back_in_the_middle_of_a_stage(slides_and_spec):
    slides, spec = slides_and_spec
    federation = new_federation(**QUICK)
    teach(federation, slides, spec, ["nsclc"])
    federation.add([slide for slide in slides if slide.task == "rcc"], spec)
    west = federation.registries["West"]
    model = federation.settle(lambda _: west.taken_back() or west.take_back(1))
    assert [str(name) for name in model.batches if name.site == "West"] == ["West/2"]
    assert [lineage.erased_in(federation.store, note) for note in federation.store.all(ReleaseNote)] == [
        [("West", 1)],
        [],
        [],
    ]
    assert {buffer.name.task for buffer in west.store.all(ClassBuffer)} == {"rcc"}


@pytest.mark.parametrize("copied_after", [[], ["nsclc"]])
def test_a_restored_coordinator_catches_up_with_its_sites(slides_and_spec, model_file, tmp_path, copied_after):
    federation = new_federation(**QUICK)
    for task in copied_after:
        teach(federation, *slides_and_spec, [task])
    federation.store.copy_to(tmp_path / "copy.db")
    lost = teach(federation, *slides_and_spec, ["nsclc", "rcc"][len(copied_after) :])
    members, federation.store = federation.store.all(Member), Store(tmp_path / "copy.db")
    for member in members:  # The lead admits again those who came after the copy.
        federation.store.put(member, member.name)
    again = federation.settle()
    assert (again.batches, sorted(again.patients)) == (lost.batches, sorted(lost.patients))
    assert set(site_models(federation).values()) == {again.to_bytes()}
    assert not copied_after or again.to_bytes() == model_file.read_bytes()
