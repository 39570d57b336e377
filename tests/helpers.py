"""Small cohorts and federations for tests."""

import csv
import subprocess
import sys

import torch

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.checking import check_bags
from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.cohorts.slide import Slide
from fedslide.common.release.scorer import Scorer
from fedslide.common.sums.batches import Policy
from fedslide.common.tasks.task import built_in_tasks
from fedslide.server.history.records import Federation
from fedslide.simulations.baselines.table import ALL_METHODS
from fedslide.simulations.federations.local import LocalFederation

CPU = torch.device("cpu")
LUNG, KIDNEY = built_in_tasks()["nsclc"], built_in_tasks()["rcc"]
QUICK = {"rounds": 2, "min_steps": 1}


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def run_command(*arguments, **options):
    command = [sys.executable, "-m", "fedslide", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def load_cohort(folder):
    cohort = Cohort(folder)
    slides = cohort.with_files(cohort.slides("site"))
    return slides, check_bags(slides)


def new_federation(method="fedslide", tasks=(LUNG, KIDNEY), seed=0, device=CPU, epsilon=None, **changes):
    settings = ALL_METHODS[method].defaults.changed(changes, "test")
    return LocalFederation(
        Federation(method=method, settings=settings, seed=seed),
        ALL_METHODS[method],
        tasks,
        Policy(),
        device,
        Cache(),
        epsilon,
    )


def teach(federation, slides, spec, order=("nsclc", "rcc")):
    for task in order:
        federation.add([slide for slide in slides if slide.task == task], spec)
        model = federation.settle()
    return model


def head_scores(model, bags, device=CPU):
    """By the heads' kinds."""
    scorer = Scorer(model, device)
    return dict(zip((head.kind for head in model.heads), scorer.scores(scorer.describe(bags)), strict=True))


def listen(federation):
    """Collect the bytes of every request and reply."""
    requests, replies = [], []
    federation.overhear(lambda _, request, reply: (requests.append(request), replies.append(reply)))
    return requests, replies


def slide(patient, label="LUAD", task="nsclc", number=0):
    return Slide(
        slide_id=f"{patient}-{task}-{label}-{number}",
        patient=patient,
        task=task,
        label=label,
        path=f"{patient}{task}{label}{number}",
    )


def site_cohort(cohort, folder, site):
    folder.mkdir()
    (folder / "features").symlink_to(cohort / "features")
    write_csv(folder / "labels.csv", [row for row in read_csv(cohort / "labels.csv") if row["site"] == site])
    return folder
