"""Seeded property tests: what must hold for any input."""

import csv
import io
from itertools import combinations

import openpyxl
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedslide import InputError
from fedslide.client.batches.records import Batch, Profile, cell_of
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.cohorts.label_table import read_label_table
from fedslide.client.privacy.gate import Gate, Outgoing
from fedslide.client.privacy.groups import validation_groups
from fedslide.common.bags import Bag
from fedslide.common.daemon.identity import new_key
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.exchange.joining import Catalogue
from fedslide.common.exchange.messages import Subtotals
from fedslide.common.model import Model
from fedslide.common.storage.store import Store
from fedslide.common.sums.scatter import Scatter
from fedslide.server.aggregation.weights import average
from helpers import LUNG, head_scores, slide

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
vectors = st.lists(st.floats(-100, 100, width=32), min_size=3, max_size=3).map(torch.tensor)


@seeded
@given(st.dictionaries(st.text(max_size=3), st.tuples(vectors, st.floats(0.01, 1000)), min_size=1), st.randoms())
def test_an_average_lies_among_the_changes_in_any_order(sites, random):
    changes, weights = ({site: pair[n] for site, pair in sites.items()} for n in (0, 1))
    mean, stacked = average(changes, weights), torch.stack(list(changes.values()))
    assert (stacked.amin(0) - 1e-3 <= mean).all() and (mean <= stacked.amax(0) + 1e-3).all()
    assert torch.equal(mean, average(dict(random.sample(list(changes.items()), len(changes))), weights))
    torch.testing.assert_close(mean, average(changes, {site: 7 * w for site, w in weights.items()}), atol=1e-3, rtol=0)


@seeded
@given(st.lists(st.tuples(st.lists(vectors, min_size=1, max_size=6), st.integers(0, 4)), min_size=1, max_size=4))
def test_cutting_and_summing_scatters_keeps_their_variance(batches):
    total = Scatter.total([Scatter.cut(torch.stack(rows), rank, len(rows)) for rows, rank in batches])
    every = torch.stack([row for rows, _ in batches for row in rows])
    assert total.mean_variance == pytest.approx(float(every.double().square().mean()), rel=1e-4, abs=1e-4)


additions = st.lists(
    st.tuples(st.integers(0, 24), st.sampled_from(["LUAD", "LUSC"])),
    min_size=8,
    max_size=30,
    unique_by=lambda pair: pair[0],
)


@seeded
@given(st.lists(additions | st.none(), min_size=2, max_size=7))
def test_no_two_sums_differ_by_a_few_patients_whatever_the_operator_does(actions):
    store, sent = Store(), set()
    store.put(Profile(name="North", min_patients=3, epsilon=None))
    registry = BatchRegistry(store)
    for rows in actions:
        if rows:
            registry.add(
                "nsclc",
                [slide(f"p{n}", label).replace(validation=n % 4 == 0) for n, label in rows],
                FeatureSpec(width=4),
            )
        elif store.keys(Batch):
            registry.take_back(store.keys(Batch)[0])
        registry.form_batches(Catalogue(tasks=(LUNG,)))
        cells = [cell for batch in store.all(Batch) for cell in batch.cells()]
        if cells := cells + [cell_of(group.slides) for group in validation_groups(store, store.keys(Batch))]:
            Gate(store, new_key()).let_out(Outgoing(Subtotals(of_sums=()), cells))
        sent |= {frozenset(patient for patient, _ in cell) for cell in cells}
    assert all(len(patients) >= 3 for patients in sent)
    assert all(len(one ^ other) >= 3 for one, other in combinations(sent, 2))


cells = st.text(st.characters(categories=("L", "N", "P", "Zs")), min_size=1, max_size=8).map(str.strip).filter(bool)


@seeded
@given(
    rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=5),
    form=st.sampled_from([",", ";", "\t", "xlsx"]),
    header=st.sampled_from([("slide_id", "label"), (" Slide ID ", "LABEL"), ("FILENAME", "Subtype")]),
    above=st.sampled_from([[], [["Lung cohort, 2026"], []]]),
    windows=st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, rows, form, header, above, windows):
    lines, path = [*above, header, *(line for row in rows for line in (row, ["", ""]))], tmp_path / "labels.csv"
    if form == "xlsx":
        workbook, path = openpyxl.Workbook(), tmp_path / "labels.xlsx"
        for line in lines:
            workbook.active.append(list(line))
        workbook.save(path)
    else:
        csv.writer(text := io.StringIO(), delimiter=form, lineterminator="\r\n" if windows else "\n").writerows(lines)
        path.write_bytes(text.getvalue().encode("utf-8-sig" if windows else "utf-8"))
    assert [(row.cells["slide_id"], row.cells["label"]) for row in read_label_table(path).rows] == rows


@seeded
@given(st.binary(max_size=60), st.sampled_from(["labels.csv", "labels.xlsx"]))
def test_any_bytes_are_a_table_or_a_clear_refusal(tmp_path, junk, name):
    (tmp_path / name).write_bytes(b"slide_id,label\n" + junk)
    try:
        assert all({"slide_id", "label"} <= row.cells.keys() for row in read_label_table(tmp_path / name).rows)
    except InputError as error:
        assert name in str(error)


@seeded
@given(st.data())
def test_a_damaged_model_is_refused_or_still_answers(model_file, tmp_path, data):
    whole = model_file.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    place = data.draw(st.integers(0, header) | st.integers(0, len(whole) - 1))
    tail = (
        b""
        if data.draw(st.integers(0, 5)) == 0
        else bytes([data.draw(st.sampled_from(b'019a"-\xff'))]) + whole[place + 1 :]
    )
    (tmp_path / "model").write_bytes(whole[:place] + tail)
    try:
        model = Model.load(tmp_path / "model")
    except InputError as error:
        assert "not a model" in str(error)
    else:
        scores = list(head_scores(model, [Bag(torch.ones(3, 32))]).values())
        assert tail and model.fusion.log_probabilities(scores).shape == (1, len(model.classes))


def test_a_model_is_written_as_it_was_read(model_file):
    assert Model.load(model_file).to_bytes() == model_file.read_bytes()
