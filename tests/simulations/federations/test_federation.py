"""Whole runs of the two apps."""

import shutil
from pathlib import Path

import h5py
import pytest
import safetensors.torch
import torch
from torch.nn.functional import normalize

from fedslide.client.batches.records import Batch
from fedslide.client.cohorts.bag_files import read_bag
from fedslide.common.exchange.flower_private import from_wire
from fedslide.common.heads.closed_form import SketchMatrix
from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.model import Model
from fedslide.common.networks.inference import embed
from fedslide.common.sums.sketch import FactoredMatrix, sketch
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.server.exchange.messenger import SitesLostError
from fedslide.server.history.tensors import References
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import CPU, KIDNEY, LUNG, QUICK, head_scores, listen, load_cohort, new_federation, teach


def test_the_same_seed_gives_the_same_model(slides_and_spec, model_file):
    slides, spec = slides_and_spec
    assert teach(new_federation(**QUICK), slides[::-1], spec).to_bytes() == model_file.read_bytes()
    assert teach(new_federation(seed=1, **QUICK), slides, spec).to_bytes() != model_file.read_bytes()


def test_the_closed_form_head_ignores_the_order_of_sites_and_tasks(slides_and_spec):
    slides, spec = slides_and_spec
    together = teach(new_federation("statistics"), slides, spec)
    federation = new_federation("statistics")
    for site in ("West", "North", "South"):
        apart = teach(federation, [slide for slide in slides if slide.site == site], spec, order=("rcc", "nsclc"))
    assert (together.release, apart.release) == (2, 6)
    rows = [apart.classes.index(name) for name in together.classes]
    assert rows != sorted(rows)
    torch.testing.assert_close(apart.heads[0].weight[rows], together.heads[0].weight)
    torch.testing.assert_close(apart.heads[0].bias[rows], together.heads[0].bias)


@pytest.mark.parametrize("method", ["fedslide", "adafgrad"])
def test_no_id_path_or_slide_vector_is_in_any_message(slides_and_spec, cohort, method):
    slides, spec = slides_and_spec
    federation = new_federation(method, **QUICK)
    requests, replies = listen(federation)
    models = [teach(federation, slides, spec, [task]) for task in ("nsclc", "rcc")]
    traffic = b"".join(requests + replies)
    assert b"nsclc" in traffic
    for secret in ("synthetic-0", "patient-0", "PATIENT-0", "000.h5", "labels.csv", cohort.name):
        assert secret.encode() not in traffic

    bags = [read_bag(Path(slide.path))[0] for slide in slides]
    private = [torch.cat([bag.regions for bag in bags]), torch.stack([bag.regions.mean(0) for bag in bags])]
    private += [embed(model.network.build(), bags) for model in models]
    for head in models[-1].heads[1:]:
        private.append(torch.stack([sketch(bag.regions, head.matrix) for bag in bags]))
    tensors = [
        tensor
        for reply in replies
        for tensor in safetensors.torch.load(from_wire(reply).content["record"]["bytes"].data).values()
    ]
    assert tensors
    for vectors in private:
        for tensor in (t for t in tensors if t.numel() and t.shape[-1] == vectors.shape[1]):
            sent = tensor.reshape(-1, vectors.shape[1])
            assert torch.cdist(normalize(sent), normalize(vectors)).min() > 0.005


def test_a_withheld_class_influences_nothing_that_leaves(slides_and_spec, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "0")
    slides, spec = slides_and_spec
    rare = [slide for slide in slides if (slide.site, slide.label) == ("West", "LUSC")]
    common = [slide for slide in slides if slide not in rare]
    sent = []
    for taught in (common, common + rare[:4]):
        federation = new_federation(**QUICK)
        _, replies = listen(federation)
        teach(federation, taught, spec)
        sent.append([from_wire(reply).content["record"]["bytes"].data for reply in replies])
    assert sent[0] == sent[1]


def test_sealed_bags_are_never_read_again_and_references_stay_frozen(own_cohort):
    slides, spec = load_cohort(own_cohort)
    federation = new_federation(**QUICK)
    teach(federation, slides, spec, ["nsclc"])
    references = federation.store.require(References, "North/1").means
    for registry in federation.registries.values():
        assert {buffer.name.label for buffer in registry.store.all(ClassBuffer)} == {"LUAD", "LUSC"}
        for slide in registry.store.require(Batch, 1).training:
            Path(slide.path).unlink()
            federation.cache.forget(slide.path)
    assert teach(federation, slides, spec, ["rcc"]).release == 2
    assert torch.equal(federation.store.require(References, "North/1").means, references)


def test_an_exceptions_text_stays_at_the_site(own_cohort, caplog):
    slides, spec = load_cohort(own_cohort)
    shutil.rmtree(own_cohort / "features")
    federation = new_federation("statistics")
    _, replies = listen(federation)
    with pytest.raises(SitesLostError, match="North"):
        teach(federation, slides, spec)
    assert str(own_cohort) in caplog.text
    assert b"synthetic" not in b"".join(replies)


def test_a_stage_resumes_from_its_last_round(slides_and_spec, model_file):
    slides, spec = slides_and_spec
    federation = new_federation(**QUICK)
    teach(federation, slides, spec, ["nsclc"])
    federation.add([slide for slide in slides if slide.task == "rcc"], spec)
    with pytest.raises(ZeroDivisionError):
        federation.settle(lambda _: 1 / 0)
    rounds = []
    assert federation.settle(rounds.append).to_bytes() == model_file.read_bytes()
    assert rounds == [2]


def test_hit_learns_from_features_that_hardly_vary(own_cohort):
    for path in (own_cohort / "features").iterdir():
        with h5py.File(path, "r+") as file:
            file["features"][...] += 30
    slides, spec = load_cohort(own_cohort)
    model = teach(new_federation(rounds=4), slides, spec)
    answers = head_scores(model, (read_bag(Path(slide.path))[0] for slide in slides))["network"].argmax(1)
    assert model.network.architecture.gain > 10
    assert sum(model.classes[n] == slide.class_name for n, slide in zip(answers, slides, strict=True)) > 0.7 * len(
        slides
    )


def test_a_method_without_a_closed_form_head_is_sent_no_sketch(slides_and_spec):
    federation = new_federation("scda", **QUICK)
    assert teach(federation, *slides_and_spec).shapes
    assert {batch.sketch_means.numel() for batch in federation.store.all(BatchStatistics)} == {0}


def test_a_task_gains_a_class(slides_and_spec):
    slides, spec = slides_and_spec
    federation = new_federation(**QUICK)
    first = teach(federation, [slide for slide in slides if slide.label != "CHRCC"], spec, ["rcc"])
    second = teach(federation, [slide for slide in slides if slide.label == "CHRCC"], spec, ["rcc"])
    assert second.classes == (*first.classes, ("rcc", "CHRCC"))


@pytest.mark.parametrize("device", [CPU, pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)], ids=str)
def test_bags_with_and_without_patches_train_together(tmp_path, device):
    shapes = [Shape(sites=[site], regions=(1, 4), width=16, patches=n) for site, n in (("A", 4), ("B", 0))]
    loaded = [load_cohort(generate_cohort(tmp_path / r.sites[0], [LUNG, KIDNEY], r)) for r in shapes]
    slides = loaded[0][0] + [
        s.replace(site="A", slide_id=f"b{s.slide_id}", patient=f"b{s.patient}") for s in loaded[1][0]
    ]
    model = teach(new_federation(device=device, **QUICK), slides, loaded[0][1])
    bags = [read_bag(Path(slide.path))[0] for slide in slides]
    assert model.network.architecture.patches == 4
    torch.testing.assert_close(head_scores(model, bags, device), head_scores(model, bags), atol=1e-3, rtol=1e-3)


def test_a_wide_federation_keeps_the_dense_sketch_that_it_began_with(tmp_path):
    shape = Shape(sites=["A"], patients=8, regions=(2, 3), width=800)
    slides, spec = load_cohort(generate_cohort(tmp_path, [LUNG, KIDNEY], shape))
    federation, dense = new_federation("statistics"), torch.nn.functional.normalize(torch.randn(800, 4096), dim=0)
    federation.store.put(SketchMatrix(matrix=dense))
    assert torch.equal(teach(federation, slides, spec).heads[0].matrix, dense)
    teach(new_federation("statistics"), slides, spec).save(tmp_path / "model.safetensors")
    assert isinstance(Model.load(tmp_path / "model.safetensors").heads[0].matrix, FactoredMatrix)
