"""Each baseline against what its paper says that it does."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.functional import cross_entropy, normalize

import fedslide
from fedslide import InputError
from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.privacy.audit import AuditEntry
from fedslide.client.training import local
from fedslide.common.bags import Bag, Stack
from fedslide.common.encoders.table import DEFAULT_TEXT_ENCODER
from fedslide.common.exchange.flower_private import from_wire
from fedslide.common.methods.protocol import Examples, Lesson
from fedslide.common.model import Model
from fedslide.common.networks.classifier import Architecture, Output
from fedslide.common.networks.hit import HIT
from fedslide.common.settings import Settings
from fedslide.common.tasks.task import ClassName
from fedslide.server.history.records import Federation
from fedslide.server.stages.prototypes import make_prototype
from fedslide.simulations.baselines.agem import projected
from fedslide.simulations.baselines.slide_buffer import KeptSlide, SlideBuffer
from fedslide.simulations.baselines.table import ALL_METHODS
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import CPU, KIDNEY, LUNG, QUICK, listen, new_federation, read_csv, teach

REHEARSAL = ["gdumb", "er-ace", "agem", "derpp", "conslide"]


def network(classes):
    torch.manual_seed(0)
    hit = HIT(Architecture(features=4, patches=0, width=4), 0)
    hit.grow([ClassName("task", str(n)) for n in range(classes)], 0)
    return hit


def lesson(labels, kept=None, hit=None, **settings):
    bags = [Bag(torch.randn(3, 4, generator=torch.Generator().manual_seed(n))) for n in range(len(labels))]
    rng, hit = np.random.default_rng(0), hit or network(max(labels) + 1)
    return Lesson(Settings(**settings), rng, hit, labels, bags.__getitem__, lambda _: kept)


def examples(labels):
    return Examples([None] * len(labels), torch.tensor(labels), sorted(set(labels)), None, None)


def fake_step(labels, logits, slides, **settings):
    """A step whose network answers with the given logits."""
    return SimpleNamespace(
        settings=Settings(**settings),
        rng=np.random.default_rng(0),
        real=examples(labels),
        patients=torch.ones(logits[0].shape[1]),
        kept=lambda _: SlideBuffer(slides=slides),
        sampled=lambda _, labels: examples(labels),
        forward=lambda *_: [Output(part, None, None, None) for part in logits],
    )


def kept_slide(label, logits=(0.0,)):
    return KeptSlide(label=label, key=0, regions=torch.zeros(1, 4), patches=None, logits=torch.tensor(logits))


def test_the_slide_buffer_is_balanced_and_holds_whole_slides():
    method = ALL_METHODS["derpp"]
    first = method.keep(lesson([0] * 50 + [1] * 2, buffer_slides=10))
    assert np.bincount([slide.label for slide in first.slides]).tolist() == [8, 2]
    second = method.keep(lesson([2] * 50, first, buffer_slides=10))
    assert np.bincount([slide.label for slide in second.slides]).tolist() == [4, 2, 4]
    assert {(len(s.regions), s.label == 2, len(s.logits)) for s in second.slides} == {(3, False, 2), (3, True, 3)}


def test_er_ace_lets_no_new_slide_push_an_absent_class_down():
    incoming, replayed = torch.randn(2, 4, requires_grad=True), torch.randn(1, 4, requires_grad=True)
    ALL_METHODS["er-ace"].loss(fake_step([2, 3], [incoming, replayed], [kept_slide(0)])).backward()
    assert not incoming.grad[:, :2].any()
    assert incoming.grad[:, 2:].all() and replayed.grad.all()


def test_derpp_by_hand():
    real, replayed, compared = torch.tensor([[[0.0, 0, 1]], [[2.0, 0, 0]], [[1.0, 5, 9]]])
    step = fake_step(
        [2], [real, replayed, compared], [kept_slide(0, (2.0, 2.0))], distillation_weight=0.1, replay_weight=3
    )
    expected = (
        cross_entropy(real, torch.tensor([2])) + 0.1 * (1 + 9) / 2 + 3 * cross_entropy(replayed, torch.tensor([0]))
    )
    torch.testing.assert_close(ALL_METHODS["derpp"].loss(step), expected)


def test_agem_removes_only_an_opposing_part():
    reference = torch.tensor([2.0, 0])
    assert projected(torch.tensor([-1.0, 3]), reference).tolist() == [0, 3]
    assert projected(torch.tensor([1.0, 3]), reference).tolist() == [1, 3]


def test_ewc_pulls_as_the_sum_of_each_stages_penalty():
    method, anchors, springs = ALL_METHODS["ewc"], [], None
    for classes in (2, 3):
        hit = network(classes)
        hit.embed.weight.data += classes
        alone = method.keep(lesson([0, 1], hit=hit))
        anchors.append((alone.fisher, {name: p.detach().flatten() for name, p in hit.named_parameters()}))
        springs = method.keep(lesson([0, 1], springs, hit))
    now = network(4)
    penalty = sum(
        (fisher[name] * (parameter.flatten()[: len(fisher[name])] - past[name]) ** 2).sum()
        for fisher, past in anchors
        for name, parameter in now.named_parameters()
    )
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(7 / 2 * penalty, list(now.parameters()))])
    step = fake_step([0], [torch.zeros(1, 4)], [], penalty_weight=7)
    vars(step).update(network=now, kept=lambda _: springs, gradient=lambda _: torch.zeros_like(expected))
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(method.gradient(step), expected, atol=2e-6, rtol=1e-3)


def test_ewcs_fisher_of_the_heads_bias_is_the_variance_of_the_answer():
    taught = lesson([0, 1] * 50)
    answers = taught.network(Stack.of(list(map(taught.bag, range(100))), CPU)).logits.softmax(1).detach()
    fisher = ALL_METHODS["ewc"].keep(taught).fisher["head_bias"]
    torch.testing.assert_close(fisher, (answers * (1 - answers)).mean(0), atol=0.03, rtol=0)


def test_fedprox_keeps_a_round_short(slides_and_spec, monkeypatch):
    lengths, train = [], local.train_round
    monkeypatch.setattr(local, "train_round", lambda *a: lengths.append(train(*a)) or lengths[-1])
    for weight in (0, 100):
        federation = new_federation("fedprox", rounds=1, min_steps=60, learning_rate=1e-3, penalty_weight=weight)
        teach(federation, *slides_and_spec, ["nsclc"])
    assert lengths[-1].norm() < lengths[2].norm() / 3


def test_gdumb_owes_nothing_to_earlier_weights(slides_and_spec):
    models = []
    for rate in (1e-2, 1e-4):
        federation = new_federation("gdumb", **QUICK, learning_rate=rate)
        teach(federation, *slides_and_spec, ["nsclc"])
        federation.store.put(new_federation("gdumb", **QUICK).store.require(Federation))
        models.append(teach(federation, *slides_and_spec, ["rcc"]).network.to_bytes())
    assert models[0] == models[1]


@pytest.mark.parametrize("method", [*REHEARSAL, "ewc"])
def test_buffers_stay_at_their_site_and_sealed_bags_are_not_read(slides_and_spec, method):
    slides, spec = slides_and_spec
    federation = new_federation(method, **QUICK)
    _, replies = listen(federation)
    teach(federation, slides, spec, ["nsclc"])
    read, bag = [], federation.cache.bag
    federation.cache.bag = lambda path: read.append(path) or bag(path)
    teach(federation, slides, spec, ["rcc"])
    assert read and not set(read) & {
        slide.path for slide in slides if slide.task == "nsclc" and not slide.is_validation(0)
    }
    sent = [safetensors.torch.load(from_wire(r).content["record"]["bytes"].data) for r in replies]
    assert {name.split(".")[-1] for tensors in sent for name in tensors} == {"total"}
    audited = {entry.kind for entry in federation.registries["North"].store.all(AuditEntry)}
    assert audited == {"Announcement", "Update", "Assessment", "Tallies"}
    row = read_bag(Path(slides[0].path))[0].regions[0]
    assert all(form.numpy().tobytes() not in b"".join(replies) for form in (row, row.half()))


def test_rehearsal_beats_finetuning(cohort, tmp_path):
    quick = {"rounds": 4, "learning_rate": 2e-3}
    methods = ["finetune", *REHEARSAL]
    results = fedslide.simulate(
        "auto", tmp_path, data=cohort, methods=methods, folds=[0], pooled=True, settings=quick, jobs=1, figures=False
    )
    forgotten, *kept = (method.folds[0].accuracy_by_stage[-1]["nsclc"] for method in results.methods.values())
    assert min(kept) > forgotten + 30


def test_local_answers_with_each_sites_own_model(own_cohort, tmp_path):
    (tmp_path / "plan.toml").write_text('[sites.West]\norder = ["nsclc"]\n')
    results = fedslide.simulate(
        tmp_path / "plan.toml", tmp_path, data=own_cohort, methods="local", folds=[0], settings=QUICK, figures=False
    )
    west = Model.load(tmp_path / "models" / "local-fold0-West.safetensors")
    assert (west.contributors, [task.name for task in west.tasks]) == (("West",), ["nsclc"])
    sites = {row["slide_id"]: row["site"] for row in read_csv(own_cohort / "labels.csv")}
    answered = {(sites[row["slide_id"]], row["predicted_task"]) for row in read_csv(tmp_path / "predictions.csv")}
    assert ("West", "rcc") not in answered and ("North", "rcc") in answered
    assert results.methods["local"].folds[0].bytes_from_sites == 0


def test_zeroslide_on_aligned_features(tmp_path):
    meanings = {
        ClassName(task.name, label): make_prototype(DEFAULT_TEXT_ENCODER, task.prompts(label)).vector.numpy()
        for task in (LUNG, KIDNEY)
        for label in task.classes
    }
    generate_cohort(tmp_path, [LUNG, KIDNEY], Shape(["A"], 15, (3, 6), width=384, meanings=meanings))
    (tmp_path / "plan.toml").write_text('tasks = ["nsclc", "rcc"]\ndata = "."\naligned_with_text = true\n')
    results = fedslide.simulate(tmp_path / "plan.toml", tmp_path / "out", methods="zeroslide", folds=[0], figures=False)
    assert results.methods["zeroslide"].metrics["acc"] > 70
    model = Model.load(tmp_path / "out" / "models" / "zeroslide-fold0.safetensors")
    prototypes = torch.tensor(np.array([meanings[name] for name in model.classes]))
    torch.testing.assert_close(normalize(model.network.weights["head_weight"]), prototypes)
    assert read_csv(tmp_path / "out" / "tables" / "table4-zeroslide.csv")[0]["Method"] == "zeroslide"


@pytest.mark.parametrize(
    ("scenario", "declared", "reason"),
    [("", None, "another tool made them"), ("", "titan", "CONCH"), ("aligned_with_text = true", None, "32 wide")],
)
def test_zeroslide_refuses_other_features(cohort, tmp_path, scenario, declared, reason):
    (tmp_path / "plan.toml").write_text(scenario)
    with pytest.raises(InputError, match=reason):
        fedslide.simulate(tmp_path / "plan.toml", tmp_path, data=cohort, methods="zeroslide", features_from=declared)


def test_the_example_of_adding_a_method(cohort, tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "add-a-method.md").read_text()
    (tmp_path / "lwf.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    methods = [f"{tmp_path}/lwf.py", f"{tmp_path}/lwf.py+distillation_weight=0"]
    fedslide.simulate("auto", tmp_path, data=cohort, methods=methods, folds=[0], settings=QUICK, jobs=2, figures=False)
    models = [Model.load(path) for path in tmp_path.glob("models/*.safetensors")]
    assert [model.method for model in models] == ["lwf", "lwf"]
    assert models[0].network.to_bytes() != models[1].network.to_bytes()
