"""How well the scatter, the class means and the updates tell a site's training patients from its others.

    python -m fedslide.simulations.benchmarks.membership COHORT [--method statistics] [--epsilon E|none]

The tester holds each patient's features and label, and all that the coordinator received. It is tuned for each
run: the AUC is the higher of its best single score, and of a logistic regression on all its scores that is fitted
on the other sites. Patients are compared within a site and class.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from fedslide.client.cohorts.cache import Cache
from fedslide.common.privacy.accountant import DEFAULT_EPSILON, check_epsilon
from fedslide.common.questions.scores import auc
from fedslide.common.sums.batches import Policy
from fedslide.simulations.benchmarks.harness import accuracies, parser_for
from fedslide.simulations.benchmarks.membership.clues import all_clues
from fedslide.simulations.benchmarks.membership.evidence import Lineup, gather
from fedslide.simulations.benchmarks.membership.totals import attack_totals
from fedslide.simulations.studies.scenario import Scenario
from fedslide.simulations.studies.study import Reading, open_study


def best_auc(lineups: Sequence[Lineup], clues: Sequence[Tensor]) -> float:
    scores = [((part - part.mean(0)) / part.std(0).clamp_min(1e-12)).numpy() for part in clues]
    members, sites = (
        [lineup.is_member.numpy() for lineup in lineups],
        np.array([lineup.batch.site for lineup in lineups]),
    )
    fitted = {
        site: LogisticRegression(max_iter=500).fit(
            *(np.concatenate([part[n] for n in np.flatnonzero(sites != site)]) for part in (scores, members))
        )
        for site in set(sites)
    }
    combined = [
        np.column_stack([part, fitted[site].decision_function(part)]) for part, site in zip(scores, sites, strict=True)
    ]
    aucs = np.array(
        [[auc(column, inside) for column in part.T] for part, inside in zip(combined, members, strict=True)]
    )
    means = np.average(aucs, 0, [(~inside).sum() for inside in members])
    return float(np.maximum(means, 1 - means).max())


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--scenario", default="auto")
    parser.add_argument("--method", default="fedslide", choices=("fedslide", "statistics"))
    parser.add_argument("--epsilon", default=DEFAULT_EPSILON, metavar="E|none")
    parser.add_argument("--patients-per-direction", type=int, default=Policy().patients_per_direction, metavar="N")
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--tuning", action="store_true", help="test against patients held out of the training folds")
    arguments = parser.parse_args()
    with open_study(Scenario.load(arguments.scenario), Reading(arguments.cohort), 0, "cpu") as study:
        training, others = study.split(arguments.fold, arguments.tuning, 0)
        if arguments.epsilon == "none":
            policy = Policy(patients_per_direction=arguments.patients_per_direction)
            evidence = gather(study, training, others, arguments.method, policy)
            model, lineups, clues = evidence.model, evidence.lineups, all_clues(evidence)
        else:
            epsilon = check_epsilon(arguments.epsilon)
            model, lineups, clues = attack_totals(study, training, others, arguments.method, epsilon)
        print("ACC {:.1f}, bACC {:.1f}".format(*accuracies(model, others, Cache())))
        for name, scores in clues.items():
            print(f"AUC {best_auc(lineups, scores):.3f}: {name}")


if __name__ == "__main__":
    main()
