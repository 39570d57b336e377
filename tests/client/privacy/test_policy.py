from itertools import count, islice

import pytest
import torch

from fedslide.client.batches.records import Batch, Profile, Seal, cell_of
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.batches.withheld import withheld
from fedslide.client.privacy.audit import AuditEntry, AuditHead, read_audit
from fedslide.client.privacy.gate import Gate, Outgoing, PolicyError
from fedslide.client.privacy.groups import validation_groups
from fedslide.common.daemon.identity import new_key
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.exchange.joining import Catalogue
from fedslide.common.exchange.messages import Reply, Subtotals
from fedslide.common.storage.store import Store
from fedslide.common.sums.protocol import Subtotal
from helpers import KIDNEY, LUNG, slide

SPEC = FeatureSpec(width=4)
UPDATE = Subtotals(of_sums=((Subtotal(total=torch.ones(3)),),))


@pytest.fixture
def registry():
    store = Store()
    store.put(Profile(name="North", epsilon=None))
    return BatchRegistry(store)


def patients(registry, prefix, number, label="LUAD", task="nsclc", validation=False):
    drawn = (slide(f"{prefix}{index}", label, task) for index in count())
    return list(islice((one for one in drawn if one.is_validation(registry.profile.seed) == validation), number))


def offer(registry, slides):
    registry.add(slides[0].task, slides, SPEC)
    registry.form_batches(Catalogue(tasks=(LUNG, KIDNEY)))
    return [batch.offer().patients for batch in registry.open_batches()]


def test_a_tenth_of_patients_are_for_validation(registry):
    assert 450 < sum(slide(f"p{number}").is_validation(registry.profile.seed) for number in range(5000)) < 550


def test_a_small_class_waits_for_a_later_batch(registry):
    rare = patients(registry, "b", 4, "LUSC") + patients(registry, "v", 2, "LUSC", validation=True)
    assert offer(registry, patients(registry, "a", 5) + rare) == [{"LUAD": 5}]
    assert registry.store.require(Batch, 1).validation == ()
    assert withheld(registry) == [("nsclc", "LUSC", 6, "4 training patients, and 5 are needed")]
    assert offer(registry, patients(registry, "c", 1, "lusc")) == [{"LUAD": 5}, {"LUSC": 5}]
    assert withheld(registry) == []


def test_patients_are_counted_not_slides(registry):
    patient = patients(registry, "a", 1)[0].patient
    assert offer(registry, [slide(patient, number=number) for number in range(9)]) == []


def test_new_slides_of_a_sent_patient_join_no_batch(registry):
    first = patients(registry, "a", 5)
    offer(registry, first)
    again = [slide(one.patient, number=1) for one in first[:2]]
    assert offer(registry, again + patients(registry, "b", 3)) == [{"LUAD": 5}]
    assert [(entry.slides, entry.reason[:9]) for entry in withheld(registry)] == [(3, "3 trainin"), (2, "they serv")]


def test_a_slide_is_known_by_its_bag_under_any_id(registry):
    first = patients(registry, "a", 5)
    renamed = [new.replace(path=old.path) for old, new in zip(first, patients(registry, "b", 5), strict=True)]
    assert offer(registry, first[:3]) == offer(registry, renamed[:3]) == []
    assert offer(registry, first) == offer(registry, renamed + patients(registry, "c", 1)) == [{"LUAD": 5}]


def test_spellings_of_a_task_wait_together_and_kinds_of_features_apart(registry):
    registry.add("nsclc", patients(registry, "w", 3), FeatureSpec(width=9))
    registry.add("Lung", patients(registry, "a", 3), SPEC)
    assert offer(registry, patients(registry, "b", 2)) == [{"LUAD": 5}]
    assert registry.drop("lung") == 3 and withheld(registry) == []


def test_a_batch_of_the_wrong_features_can_be_replaced(registry):
    slides, right = patients(registry, "a", 5), FeatureSpec(width=9)
    offer(registry, slides)
    registry.form_batches(Catalogue(tasks=(LUNG,), spec=right))
    assert registry.open_batches() == [] and "width 4 where 9" in withheld(registry)[0].reason
    registry.add("nsclc", [one.replace(path=f"new {one.path}") for one in slides], right)
    registry.form_batches(Catalogue(tasks=(LUNG,), spec=right))
    assert [batch.spec for batch in registry.open_batches()] == [right] and withheld(registry) == []


def test_a_task_that_the_coordinator_lacks_waits(registry):
    assert offer(registry, patients(registry, "a", 5, "MSI", "colon")) == []
    assert registry.unknown_tasks() == ("colon",)


def test_validation_groups_are_large_disjoint_and_fixed(registry):
    def groups_after(prefix, validation, label, task):
        offer(
            registry,
            patients(registry, prefix, 5, label, task) + patients(registry, prefix, validation, label, task, True),
        )
        batches = range(1, registry.store.last(Batch) + 1)
        return [(group.task, len(group.slides)) for group in validation_groups(registry.store, batches)]

    assert groups_after("a", 6, "LUAD", "nsclc") == [("nsclc", 6)]
    assert groups_after("b", 2, "LUAD", "nsclc") == [("nsclc", 6)]
    assert groups_after("c", 3, "PRCC", "rcc") == [("nsclc", 6), (None, 5)]
    assert groups_after("d", 4, "PRCC", "rcc") == [("nsclc", 6), (None, 5)]


def test_a_sealed_batch_cannot_be_read(registry):
    offer(registry, patients(registry, "a", 5))
    registry.store.put(Seal(batch=1, release=1), 1)
    with pytest.raises(PermissionError):
        registry.open_batch(1)


def cell(*numbers):
    return cell_of([slide(f"p{number}") for number in numbers])


def test_the_gate_refuses_small_and_overlapping_sums_even_after_a_restart(registry):
    Gate(registry.store, new_key()).let_out(Outgoing(UPDATE, [cell(1, 2, 3, 4, 5)]))
    gate = Gate(registry.store, new_key())
    gate.let_out(Outgoing(UPDATE, [cell(1, 2, 3, 4, 5), cell(6, 7, 8, 9, 10)]))
    for cells in ([cell(11, 12, 13, 14)], [cell(1, 2, 3, 4, 5, 11)], []):
        with pytest.raises(PolicyError):
            gate.let_out(Outgoing(UPDATE, cells))
    assert [(entry.kind, entry.patients) for entry in registry.store.all(AuditEntry)] == [
        ("Subtotals", 5),
        ("Subtotals", 10),
    ]


def test_the_gate_refuses_other_kinds_of_reply(registry):
    class Embeddings(Reply):
        rows: torch.Tensor

    with pytest.raises(PolicyError, match="Embeddings may not leave"):
        Gate(registry.store, new_key()).let_out(Outgoing(Embeddings(rows=torch.ones(5, 3)), [cell(1, 2, 3, 4, 5)]))


def send(registry):
    Gate(registry.store, new_key()).let_out(
        Outgoing(UPDATE, [cell for batch in registry.open_batches() for cell in batch.cells()])
    )


def relabelled(slides, label):
    return [one.replace(label=label) for one in slides]


@pytest.mark.parametrize(
    ("change", "goes"),
    [
        (lambda a, b: a + b, [{"LUAD": 12, "LUSC": 12}]),
        (lambda a, b: relabelled(a, "LUSC") + relabelled(b, "LUAD"), [{"LUAD": 12, "LUSC": 12}]),
        (lambda a, b: a[5:] + relabelled(a[:5], "LUSC") + b, [{"LUAD": 7, "LUSC": 17}]),
        (lambda a, b: a[2:] + relabelled(a[:2], "LUSC") + b, []),
        (lambda a, b: a[1:] + b, [{"LUSC": 12}]),
        # Each class differs by five or more, and the two together by one.
        (lambda a, b: a[6:] + relabelled(a[:5], "LUSC") + b, []),
        # Two new classes that add up to nearly one old one.
        (lambda a, _: a[:6] + relabelled(a[6:11], "LUSC"), []),
    ],
)
def test_patients_who_were_taken_back_go_again_only_if_no_few_stand_out(registry, change, goes):
    a, b = patients(registry, "a", 12), patients(registry, "b", 12, "LUSC")
    offer(registry, a + b)
    send(registry)
    registry.take_back(1)
    assert offer(registry, change(a, b)) == goes
    assert all("taken back" in entry.reason for entry in withheld(registry))
    assert bool(withheld(registry)) == (len(goes[0] if goes else ()) < 2)
    if goes:
        send(registry)
        assert registry.open_batches()[0].number == 2
    with pytest.raises(PolicyError):
        Gate(registry.store, new_key()).let_out(Outgoing(UPDATE, [cell_of(b[1:])]))


def test_a_batch_that_never_left_may_be_corrected_freely(registry):
    slides = patients(registry, "a", 12)
    offer(registry, slides)
    registry.take_back(1)
    assert offer(registry, slides[1:]) == [{"LUAD": 11}]


def test_a_validation_group_forms_again_only_when_it_is_whole(registry):
    training, validation = patients(registry, "a", 5), patients(registry, "v", 7, validation=True)
    for number, (returning, sizes) in enumerate([(validation, [7]), (validation[1:], []), (validation, [7])], 1):
        offer(registry, training + returning)
        assert [len(group.slides) for group in validation_groups(registry.store, [number])] == sizes
        registry.take_back(number)


TAMPERINGS = {
    "entry 2": lambda store: store.put(store.require(AuditEntry, 1).replace(patients=1), 1),
    "entry 2,": lambda store: store.delete(AuditEntry, 2),
    "newest": lambda store: store.delete(AuditEntry, 4),
    "newest ": lambda store: store.delete(AuditHead),
}


@pytest.mark.parametrize("complaint", TAMPERINGS)
def test_tampering_with_the_audit_record_shows(registry, complaint):
    registry.store.append(AuditEntry(time=0, kind="Update", size=9, patients=5, sha256="from before the chain"))
    for _ in range(3):
        Gate(registry.store, new_key()).let_out(Outgoing(UPDATE, [cell(1, 2, 3, 4, 5)]))
    whole = read_audit(registry.store)
    assert (len(whole.entries), whole.fault, read_audit(registry.store, whole.links[1]).fault) == (4, None, None)
    assert "never had" in read_audit(registry.store, "another head").fault
    TAMPERINGS[complaint](registry.store)
    assert complaint in read_audit(registry.store).fault
