"""What one bad site does to a federation, against a run without it.

    python -m fedslide.simulations.benchmarks.bad_site COHORT [--scenario tcga6] [--fold 0]

The bad site is the largest. In the last run its labels are shuffled within each task, and all it sends is well formed.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import torch

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.slide import Slide, grouped
from fedslide.client.exchange.site import Site
from fedslide.common.methods.table import METHODS
from fedslide.common.sums.batches import Policy
from fedslide.server.history.records import Federation, Hold
from fedslide.simulations.benchmarks.harness import accuracies, parser_for
from fedslide.simulations.federations.bad_sites import BAD_SITES
from fedslide.simulations.federations.local import LocalFederation
from fedslide.simulations.studies.scenario import Scenario
from fedslide.simulations.studies.study import Reading, open_study


def shuffled(slides: list[Slide]) -> list[Slide]:
    rng, found = np.random.default_rng(0), []
    for of_task in grouped(slides, "task").values():
        patients = list(grouped(of_task, "patient").values())
        labels = rng.permutation([own[0].label for own in patients]).tolist()
        found += [slide.replace(label=label) for own, label in zip(patients, labels, strict=True) for slide in own]
    return found


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--scenario", default="auto")
    parser.add_argument("--fold", type=int, default=0)
    arguments, cache, cpu, method = parser.parse_args(), Cache(), torch.device("cpu"), METHODS["fedslide"]
    with open_study(Scenario.load(arguments.scenario), Reading(arguments.cohort), 0, "cpu") as study:
        training, test = study.split(arguments.fold, False, 0)
        bad = str(Counter(slide.site for slide in training).most_common(1)[0][0])
        honest, own = ([slide for slide in training if (slide.site == bad) == is_bad] for is_bad in (False, True))
        cases = {"without it": (Site, honest), **{name: (kind, training) for name, kind in BAD_SITES.items()}}
        for name, (kind, slides) in (cases | {"shuffled labels": (Site, honest + shuffled(own))}).items():
            federation = LocalFederation(
                Federation(method="fedslide", settings=method.defaults), method, study.tasks, Policy(), cpu, cache
            )
            federation.impostors[bad] = kind
            for moment in study.timeline.moments(slides):
                federation.add(moment.slides, study.spec)
                model = federation.settle()
            assert model is not None
            acc, bacc = accuracies(model, test, cache)
            held = "; ".join(f"{hold.name}, because {hold.reason}" for hold in federation.store.all(Hold))
            print(f"{name}: ACC {acc:.1f}, bACC {bacc:.1f}. Held: {held or 'nothing'}", flush=True)


if __name__ == "__main__":
    main()
