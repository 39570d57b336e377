"""`adapt` against membership: each site in turn stays out of the federation, and adapts its release.

    python -m fedslide.simulations.benchmarks.new_hospital COHORT [--shots 5] [--tuning]

The shots come from the training folds. All three models are scored on the same test slides of that site.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.slide import Slide
from fedslide.client.home.adaptation import adapted
from fedslide.common.methods.table import METHODS
from fedslide.common.model import Model
from fedslide.common.sums.batches import Policy
from fedslide.server.history.records import Federation
from fedslide.simulations.benchmarks.harness import CPU, accuracies, parser_for
from fedslide.simulations.centres.measures import draw_shots
from fedslide.simulations.studies.folds import split
from fedslide.simulations.studies.scenario import Scenario
from fedslide.simulations.studies.study import Reading, open_study
from fedslide.simulations.studies.timeline import Moment
from fedslide.simulations.studies.variants import Variant
from fedslide.simulations.trials.pool import run_trials
from fedslide.simulations.trials.trial import EVERYONE, Trial

DRAWS = 5


class Case(NamedTuple):
    site: str
    without: Model
    member: Model
    own_training: list[Slide]
    own_test: list[Slide]


def cases(cohort: Path, tuning: bool) -> Iterator[Case]:
    federation = Federation(method="fedslide", settings=METHODS["fedslide"].defaults)
    with open_study(Scenario.load("auto"), Reading(cohort), 0, "cpu") as study:
        sites = sorted({slide.site or "" for slide in study.slides})
        for fold in study.folds:
            training, test = split(study.slides, fold, tuning, 0)
            moments = ([Moment([slide for slide in training if slide.site != out])] for out in (None, *sites))
            trials = [
                Trial(Variant("fedslide"), federation, fold, study.tasks, study.spec, m, test, Policy())
                for m in moments
            ]
            member, *others = (Model.from_bytes(models[EVERYONE]) for *_, models in sorted(run_trials(trials, [CPU])))
            for site, without in zip(sites, others, strict=True):
                yield Case(
                    site, without, member, [s for s in training if s.site == site], [s for s in test if s.site == site]
                )


def after_adapting(case: Case, shots: int, cache: Cache) -> float:
    known = [slide for slide in case.own_training if slide.task in {task.name for task in case.without.tasks}]
    models = (adapted(case.without, draw_shots(known, shots, draw), cache.bag, CPU) for draw in range(DRAWS))
    return fmean(accuracies(model, case.own_test, cache)[1] for model in models)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--tuning", action="store_true", help="score on patients held out of the training folds")
    arguments, cache, rows = parser.parse_args(), Cache(), defaultdict(list)
    for case in cases(arguments.cohort, arguments.tuning):
        row = (
            accuracies(case.without, case.own_test, cache)[1],
            after_adapting(case, arguments.shots, cache),
            accuracies(case.member, case.own_test, cache)[1],
        )
        rows[case.site].append(row)
    for site, found in [*rows.items(), ("Mean", [row for of_site in rows.values() for row in of_site])]:
        print("{}: bACC {:.1f} before, {:.1f} after adapting, {:.1f} as a member".format(site, *np.mean(found, 0)))


if __name__ == "__main__":
    main()
