"""How well a model's distance tells the slides of a task that it never learned, with each task left out in turn.

    python -m fedslide.simulations.benchmarks.abstention COHORT [--fold-column institution_fold]

The distance and its threshold come from cohort statistics alone, so no network is trained here.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from fedslide.client.cohorts.cache import Cache
from fedslide.common.heads.network import NearestMeanHead
from fedslide.common.methods.protocol import Method
from fedslide.common.methods.supplies import STAND_INS
from fedslide.common.questions.scores import auc
from fedslide.common.release.familiarity import distances
from fedslide.common.sums.batches import Policy
from fedslide.server.history.records import Federation
from fedslide.simulations.benchmarks.harness import parser_for
from fedslide.simulations.federations.local import LocalFederation
from fedslide.simulations.studies.scenario import Scenario
from fedslide.simulations.studies.study import Reading, open_study


class ShapesAlone(Method):
    network = "pooling"
    heads = (NearestMeanHead,)
    supplies = (STAND_INS,)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--fold-column")
    parser.add_argument("--tuning", action="store_true", help="score on patients held out of the training folds")
    arguments, cache, method, found = parser.parse_args(), Cache(), ShapesAlone(), defaultdict(list)
    known = []
    with open_study(
        Scenario.load("auto"), Reading(arguments.cohort, fold_column=arguments.fold_column), 0, "cpu"
    ) as study:
        for fold in study.folds:
            training, test = study.split(fold, arguments.tuning, 0)
            federation = LocalFederation(
                Federation(method="shapes", settings=method.defaults),
                method,
                study.tasks,
                Policy(),
                torch.device("cpu"),
                cache,
            )
            federation.add(training, study.spec)
            model = federation.settle()
            assert model is not None
            far = distances(model.shapes, (cache.bag(slide.path) for slide in test)).double().numpy()
            known.append(100 * (far.min(1) >= model.thresholds.greatest_distance).mean())
            # A task's shape rests on its own statistics alone, so leaving its column out is leaving the task out.
            for index, shape in enumerate(model.shapes):
                nearest, is_new = (
                    np.delete(far, index, 1).min(1),
                    np.array([slide.task == shape.task for slide in test]),
                )
                if (area := auc(nearest, is_new)) is not None:
                    found[shape.task].append(
                        (area, 100 * (nearest[is_new] >= model.thresholds.greatest_distance).mean())
                    )
    print(f"With every task learned, {np.mean(known):.1f}% of slides are called unfamiliar")
    means = {task: np.mean(rows, 0) for task, rows in found.items()}
    for task, row in [*means.items(), ("Mean", np.mean(list(means.values()), 0))]:
        print("{}: AUROC {:.3f}, and {:.0f}% of its slides past the whole model's threshold".format(task, *row))


if __name__ == "__main__":
    main()
