"""The report's tables. The numbers in their names are those of the ADaFGrad paper."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

from fedslide.common.output.tables import Cell, Estimate, Table
from fedslide.common.questions.scores import ABSTENTION_HEADINGS, calibration_error, mean_of
from fedslide.simulations.results import FoldResult, MethodResult, Results
from fedslide.simulations.studies.variants import POOLED, SMALL_BUFFER
from fedslide.simulations.trials.trial import Trial, TrialOutcome

Runs = Mapping[str, Sequence[tuple[Trial, TrialOutcome]]]
HEADINGS = {
    "acc": "ACC",
    "bacc": "bACC",
    "masked_acc": "Masked ACC",
    "auc": "AUC",
    "macc": "mACC",
    "bwt": "BWT",
    "fwt": "FWT",
    "fgt": "FGT",
    "mean_masked_acc": "Mean masked ACC",
    "mean_auc": "mAUC",
    "bwt_class_il": "BWT, no mask",
    "fwt_class_il": "FWT, no mask",
    "fgt_class_il": "FGT, no mask",
}
MAIN = ("acc", "bacc", "masked_acc", "auc", "macc", "bwt", "fwt", "fgt")


def paired_difference(ours: Sequence[float], theirs: Sequence[float], test_to_training: float) -> Estimate:
    """The mean over folds with a 95% t interval, widened for overlapping training sets (Nadeau and Bengio)."""
    differences = [one - other for one, other in zip(ours, theirs, strict=True)]
    mean, folds = fmean(differences), len(differences)
    if folds < 2:
        return Estimate(mean)
    half = float(stdtrit(folds - 1, 0.975)) * stdev(differences) * (1 / folds + test_to_training) ** 0.5
    return Estimate(mean, interval=(mean - half, mean + half))


def parent_of(name: str, results: Results) -> str | None:
    """The run's method that this one is a switched form of, pooled or not alike."""
    base, *switches = name.split("+")
    parent = "+".join([base, *(switch for switch in switches if switch == POOLED)])
    return parent if parent != name and parent in results.methods else None


def score_rows(name: str, method: MethodResult, metrics: Iterable[str], spreads: bool = True) -> list[list[Cell]]:
    """The method's row and, where it fuses several heads, one for each head alone. Last come the home models."""

    def row(label: str, means: Mapping[str, float | None], spread: Mapping[str, float | None]) -> list[Cell]:
        return [label, *(Estimate(means.get(m), spread.get(m), digits=3 if "auc" in m else 1) for m in metrics)]

    heads = method.heads if len(method.heads) > 1 else {}
    own = row(name, method.metrics, method.spread if spreads else {})
    return [
        own,
        *(
            row(f"  {head.replace('_', '-').replace('hit', 'HIT')} head" + f" of {name}" * spreads, means, {})
            for head, means in heads.items()
        ),
        *([row("  home models" + f" of {name}" * spreads, method.home, {})] if method.home else []),
    ]


def summary(results: Results) -> Table:
    """For a terminal."""
    rows = [row for name, method in results.methods.items() for row in score_rows(name, method, MAIN, spreads=False)]
    return Table(["Method", *(HEADINGS[metric] for metric in MAIN)], rows)


class Tables:
    def __init__(self, results: Results, runs: Runs) -> None:
        self._results, self._methods, self._runs = results, results.methods, runs
        self._ablations = [
            name
            for name in self._methods
            if parent_of(name, results) and set(name.split("+")[1:]) - {POOLED, SMALL_BUFFER}
        ]
        self.compared = [name for name in self._methods if name not in self._ablations]
        self.reference = next(name for name in ("fedslide", "adafgrad", *self.compared) if name in self._methods)
        tested = fmean(len(trial.test) for trial, _ in runs[self.reference])
        trained = fmean(
            sum(not slide.is_validation(trial.federation.seed) for moment in trial.moments for slide in moment.slides)
            for trial, _ in runs[self.reference]
        )
        self._test_to_training = tested / max(trained, 1)

    def _difference(self, name: str, other: str, metric: str, head: str | None = None) -> Estimate:
        ours, theirs = (
            [
                value
                for fold in self._methods[n].folds
                if (value := (fold.heads.get(head, {}) if head else fold.metrics).get(metric)) is not None
            ]
            for n in (name, other)
        )
        if name == other or not ours or len(ours) != len(theirs):
            return Estimate(None)
        return paired_difference(ours, theirs, self._test_to_training)

    def _scores(self, names: Sequence[str], metrics: Sequence[str], other: str) -> Table:
        """The first metric is also given as its difference from `other`'s."""
        rows: list[list[Cell]] = []
        for name in names:
            own, *heads = score_rows(name, self._methods[name], metrics)
            rows += [
                [*own[:2], self._difference(name, other, metrics[0]), *own[2:]],
                *([*h[:2], Estimate(None), *h[2:]] for h in heads),
            ]
        first, *others = (HEADINGS[metric] for metric in metrics)
        return Table(["Method", first, f"{first} less {other}'s", *others], rows)

    def main(self) -> Table:
        return self._scores(self.compared, ("acc", "bacc", "masked_acc", "auc", "fwt", "bwt", "fgt"), self.reference)

    def running_means(self) -> Table:
        metrics = ("macc", "mean_masked_acc", "mean_auc", "fwt_class_il", "bwt_class_il", "fgt_class_il")
        return self._scores(self.compared, metrics, self.reference)

    def ablations(self) -> Table:
        parents = {name: parent_of(name, self._results) or name for name in self._ablations}
        metrics = ("acc", "bacc", "masked_acc", "macc", "fwt", "bwt", "fgt")
        rows: list[list[Cell]] = []
        for parent in dict.fromkeys(parents.values()):
            for name in (parent, *(name for name in parents if parents[name] == parent)):
                label, first, *others = score_rows(name, self._methods[name], metrics)[0]
                changes = (self._difference(name, parent, "acc", head) for head in (None, "hit"))
                rows.append([label, first, *changes, *others])
        return Table(["Method", "ACC", "Change", "Change of the HIT head", *(HEADINGS[m] for m in metrics[1:])], rows)

    def against_zeroslide(self) -> Table:
        zero_shot = next((name for name in self.compared if name.split("+")[0] == "zeroslide"), None)
        if zero_shot is None:
            return Table([], [])
        names = [name for name in self.compared if name.split("+")[0] in ("zeroslide", "adafgrad", "fedslide")]
        return self._scores(names, ("acc", "masked_acc", "macc"), zero_shot)

    def abstention(self) -> Table:
        """ECE is also given over all folds' slides together, because few slides alone make it large."""
        rows: list[list[Cell]] = []
        for name in self.compared:
            answers = [row for _, outcome in self._runs[name] for row in outcome.predictions]
            overall = calibration_error(
                np.array([row.probability for row in answers]), np.array([row.is_right for row in answers])
            )
            method = self._methods[name]
            by_fold = (
                Estimate(method.metrics[m], method.spread[m], digits=3 if m == "ece" else 1)
                for m in ABSTENTION_HEADINGS
            )
            rows.append([name, Estimate(overall, digits=3), *by_fold])
        return Table(["Method", "ECE of all folds", *ABSTENTION_HEADINGS.values()], rows)

    def by_site(self) -> Table:
        """ACC on each site's own test slides, of all folds together."""
        names = [name for name in self.compared if not parent_of(name, self._results)]
        right: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
        for name in names:
            for trial, outcome in self._runs[name]:
                for row in outcome.predictions:
                    right[row.site][name].append(row.is_right)
                    if self._methods[name].home and POOLED not in trial.variant.switches:
                        right[row.site][f"{name}, home model"].append(row.is_right_at_home)
        columns = list(next(iter(right.values())))
        rows: list[list[Cell]] = [
            [site, len(own[names[0]]), *(Estimate(100 * fmean(own[name])) for name in columns)]
            for site, own in sorted(right.items())
        ]
        return Table(["Site", "Test slides", *columns], rows)

    def costs(self) -> Table:
        def mean(folds: Sequence[FoldResult], field: str, unit: float) -> Estimate:
            value = mean_of([getattr(fold, field) for fold in folds])
            return Estimate(None if value is None else value / unit, digits=int(unit > 1))

        columns = {
            "Seconds": ("seconds", 1),
            "Peak memory, MB": ("peak_megabytes", 1),
            "On the GPU, MB": ("peak_gpu_megabytes", 1),
        }
        columns |= {"From sites, MB": ("bytes_from_sites", 2**20), "To sites, MB": ("bytes_to_sites", 2**20)}
        rows: list[list[Cell]] = [
            [name, *(mean(method.folds, *column) for column in columns.values())]
            for name, method in self._methods.items()
        ]
        return Table(["Method", *columns], rows)

    def by_stage(self) -> Table:
        """Each task's accuracy without the mask, after each stage."""
        rows: list[list[Cell]] = []
        for name in self.compared:
            folds = [fold.accuracy_by_stage for fold in self._methods[name].folds]
            for stage in range(max(map(len, folds))):
                means = (
                    mean_of([fold[stage].get(task) for fold in folds if stage < len(fold)])
                    for task in self._results.tasks
                )
                rows.append([name, stage + 1, *map(Estimate, means)])
        return Table(["Method", "Stage", *(f"ACC on {task}" for task in self._results.tasks)], rows)

    def withheld(self) -> Table:
        """In the first fold, under the method that withheld most."""
        fold = max((method.folds[0] for method in self._methods.values()), key=lambda fold: len(fold.withheld))
        rows: list[list[Cell]] = [[row.site, row.task, row.label, row.slides, row.reason] for row in fold.withheld]
        return Table(["Site", "Task", "Class", "Slides", "Reason"], rows)

    def settings(self) -> Table:
        """Each setting's commonest value, and the methods that have another."""
        rows: list[list[Cell]] = []
        values = {name: dict(method.settings) for name, method in self._methods.items()}
        for key in values[self.reference]:
            usual = Counter(own[key] for own in values.values()).most_common(1)[0][0]
            rows.append(
                [key, str(usual), "; ".join(f"{name}: {own[key]}" for name, own in values.items() if own[key] != usual)]
            )
        return Table(["Setting", "Value", "Except"], rows)
