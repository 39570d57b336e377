"""Whether heatmaps show what decided the answer.

    python -m fedslide.simulations.benchmarks.faithfulness [MODEL COHORT FOLD]

Without arguments: on the synthetic task with small foci, whether the planted regions rank first.
With a simulation's model and its test fold: what removing the top tenth of regions costs, against a random tenth.
"""

import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor

from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.cohorts.cohort import Cohort
from fedslide.common.bags import Bag
from fedslide.common.model import Model
from fedslide.common.questions.scores import auc, mean_of
from fedslide.common.release.scorer import Scorer
from fedslide.common.tasks.task import built_in_tasks
from fedslide.simulations.benchmarks.hard_tasks import FIRST, SECOND, SHAPES
from fedslide.simulations.simulate import simulate
from fedslide.simulations.synthetic.cohorts import generate_cohort


def explained(scorer: Scorer, paths: Sequence[Path]) -> Iterator[tuple[Bag, int, Tensor]]:
    for path in paths:
        bag = read_bag(path)[0]
        (row,) = scorer.log_probabilities(descriptors := scorer.describe([bag]))
        yield bag, int(row.argmax()), scorer.relevance(bag, [own[0] for own in descriptors], row, int(row.argmax()))


def planted_foci(folder: Path) -> float | None:
    generate_cohort(folder, [built_in_tasks()[FIRST], built_in_tasks()[SECOND]], SHAPES["3% of regions decide"])
    simulate("auto", folder, data=folder, folds=[0], synthetic=True, figures=False)
    rows = (line.split(",") for line in (folder / "predictions.csv").read_text().splitlines())
    paths = [folder / "features" / f"{row[2]}.h5" for row in rows if row[3] == FIRST]
    scorer, found = Scorer(Model.load(folder / "models" / "fedslide-fold0.safetensors"), torch.device("cpu")), []
    for path, (bag, _, scores) in zip(paths, explained(scorer, paths), strict=True):
        with h5py.File(path) as file:
            found.append(auc(scores.double().numpy(), np.isin(np.arange(len(bag)), file["foci"])))
    return mean_of(found)


def removal(model: Path, cohort: Cohort, fold: int) -> np.ndarray:
    """`[slides, 3]`: the answer's probability with all regions, without the top tenth, and without a random tenth."""
    paths = [Path(slide.path) for slide in cohort.with_files(cohort.slides(None, "fold")) if slide.fold == fold]
    scorer, generator, found = Scorer(Model.load(model), torch.device("cpu")), torch.Generator().manual_seed(0), []
    for bag, answer, scores in explained(scorer, paths):
        if len(bag) > 1:
            orders = scores.argsort(descending=True), torch.randperm(len(bag), generator=generator)
            bags = [bag, *(bag.select(order[math.ceil(len(bag) / 10) :]) for order in orders)]
            found.append(scorer.log_probabilities(scorer.describe(bags))[:, answer].exp().tolist())
    return np.array(found)


def main() -> None:
    if sys.argv[1:]:
        found = removal(Path(sys.argv[1]), Cohort(Path(sys.argv[2])), int(sys.argv[3]))
        print(
            "Probability: {:.3f} whole, {:.3f} without the top tenth, {:.3f} without a random tenth".format(
                *found.mean(0)
            )
        )
        print(f"The top tenth costs more on {(found[:, 1] < found[:, 2]).mean():.1%} of {len(found)} slides")
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(f"AUROC of the planted regions, averaged over slides: {planted_foci(Path(folder)):.3f}")


if __name__ == "__main__":
    main()
