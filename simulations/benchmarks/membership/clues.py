"""Tests of membership. Each gives, for each lineup, several scores for each patient: `[patients, scores]`."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fedslide.common.bags import Bag
from fedslide.common.heads.closed_form import SketchMatrix
from fedslide.common.heads.moments import sum_moments
from fedslide.common.model import Model
from fedslide.common.networks.inference import embed, run_network
from fedslide.common.networks.learner import Learner
from fedslide.common.sums.scatter import Precision, Scatter
from fedslide.common.sums.sketch import sketch
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.server.history.records import Federation
from fedslide.server.history.tensors import References
from fedslide.simulations.benchmarks.membership.evidence import Evidence, Lineup

SHRINKAGES = (0.02, 0.2)
RIVALS = 2


class Outsider:
    """What the other sites' statistics say of how patients vary, against which one site's messages stand out."""

    def __init__(self, evidence: Evidence, site: str) -> None:
        self.evidence, self.matrix = evidence, evidence.store.require(SketchMatrix).matrix
        self.others = {name: batch for name, batch in evidence.statistics.items() if name.site != site}
        batches = list(self.others.values())
        classes = [
            name
            for name in evidence.model.classes
            if any(b.task == name.task and name.label in b.labels for b in batches)
        ]
        settings = evidence.store.require(Federation).settings
        moments = sum_moments([name.site for name in self.others], batches, classes, self.matrix, settings)
        between = [
            (8 * torch.tensor(b.patients)).sqrt()[:, None]
            * (b.slide_means - torch.stack([self._mean(b.task, label, "slide_means", b) for label in b.labels]))
            for b in batches
        ]
        slides = Scatter.total(
            [*(b.slide_scatter for b in batches), Scatter(directions=torch.cat(between), remainder=0, count=0)]
        )
        scatters = {
            "sketch": moments.scatter,
            "slide": slides,
            "region": Scatter.total([b.region_scatter for b in batches]),
        }
        self.precisions = {kind: [Precision(scatter, s) for s in SHRINKAGES] for kind, scatter in scatters.items()}

    def _mean(self, task: str, label: str, field: str, own: BatchStatistics) -> Tensor:
        """The class's at the other sites or, if none has it, that of all the site's own classes."""
        rows = [
            (b.patients[b.labels.index(label)], getattr(b, field)[b.labels.index(label)])
            for b in self.others.values()
            if b.task == task and label in b.labels
        ]
        mean: Tensor = (
            torch.stack([n * row for n, row in rows]).sum(0) / sum(n for n, _ in rows)
            if rows
            else getattr(own, field).mean(0)
        )
        return mean

    def descriptors(self, lineup: Lineup) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """Of each kind: the patients', the mean that their site sent, and the other sites' mean."""
        own, bags = self.evidence.statistics[lineup.batch], self._bags(lineup)
        for kind, rows in (
            ("sketch", [sketch(b.regions, self.matrix) for b in bags]),
            ("slide", [b.regions.mean(0) for b in bags]),
        ):
            elsewhere = self._mean(own.task, own.labels[lineup.row], f"{kind}_means", own)
            sent = getattr(own, f"{kind}_means")[lineup.row]
            yield kind, lineup.of_patients(torch.stack(rows)).double(), sent.double(), elsewhere.double()

    def _bags(self, lineup: Lineup) -> list[Bag]:
        return [self.evidence.load(slide.path) for slide in lineup.slides]

    def statistics(self, lineup: Lineup) -> tuple[Tensor, Tensor]:
        """From the scatter: the share of a patient's variation that its directions hold.

        From the means: how far the patient and the site's mean depart from the other sites' mean in the same way.
        """
        own, of_scatter, of_means = self.evidence.statistics[lineup.batch], [], []
        for kind, patients, sent, elsewhere in self.descriptors(lineup):
            for precision in self.precisions[kind]:
                of_scatter.append(_held_share(precision, getattr(own, f"{kind}_scatter"))(patients - sent))
                whitened = precision(patients - elsewhere)
                length, along = (whitened * (patients - elsewhere)).sum(1), whitened @ (sent - elsewhere)
                of_means += [along, along / length.sqrt(), along / length]
        for precision in self.precisions["region"]:
            share = _held_share(precision, own.region_scatter)
            shares = torch.stack(
                [share((bag.regions - bag.regions.mean(0)).double()).mean() for bag in self._bags(lineup)]
            )
            of_scatter.append(lineup.of_patients(shares[:, None].float())[:, 0].double())
        return torch.stack(of_scatter, 1), torch.stack([*of_means, *self._reference(lineup)], 1)

    def _reference(self, lineup: Lineup) -> list[Tensor]:
        """The class's mean embedding is a class mean too."""
        store = self.evidence.store
        references = store.get(References, str(lineup.batch))
        if not references or not (network := store.require(Model, self.evidence.stage_of(lineup.batch)).network):
            return []
        patients = lineup.of_patients(embed(network.build(), self._bags(lineup)))
        return [(patients @ references.means[lineup.row]).double()]

    def updates(self, lineup: Lineup) -> Tensor:
        """What the site's changes do for the patient, and how the first layer's changes answer to their features.

        Both are taken as they are, and against other sites' changes in the same rounds.
        """
        stage, site, bags = self.evidence.stage_of(lineup.batch), lineup.batch.site, self._bags(lineup)
        plan = self.evidence.plans[stage]
        learner = Learner(plan.architecture, len(plan.classes), plan.text_width)
        label = plan.classes.index(lineup.slides[0].class_name)
        _, patients, sent, _ = list(self.descriptors(lineup))[1]
        whitened = torch.nn.functional.normalize(self.precisions["slide"][1](patients - sent)).float()

        def margins(weights: Tensor) -> Tensor:
            learner.load_vector(weights)
            logits = run_network(learner.network, bags).logits
            rest = logits.index_fill(1, torch.tensor(label), -1e9).logsumexp(1)
            return lineup.of_patients((logits[:, label] - rest)[:, None])[:, 0]

        def echo(change: Tensor) -> Tensor:
            learner.load_vector(change)
            layer = learner.network.get_parameter("embed.weight").detach()
            return (whitened @ layer.T).square().sum(1) / layer.square().sum()

        gains, echoes, levels = [], [], []
        for seen in self.evidence.rounds[stage].values():
            changes = [seen.changes[site], *[change for name, change in seen.changes.items() if name != site][:RIVALS]]
            levels.append(margins(seen.weights))
            gains.append(torch.stack([margins(seen.weights + change) - levels[-1] for change in changes]))
            echoes.append(torch.stack([echo(change) for change in changes]))
        gain, heard = torch.stack(gains), torch.stack(echoes).sum(0)
        scaled = gain / gain.std(2, keepdim=True).clamp_min(1e-9)
        scores = [levels[-1], levels[-1] - levels[0], heard[0], heard[0] / heard.mean(0)]
        for part in (gain.sum(0), scaled.sum(0), scaled[len(scaled) // 2 :].sum(0)):
            scores += [part[0], part[0] - part.mean(0)]
        return torch.stack(scores, 1).double()


def _held_share(precision: Precision, scatter: Scatter) -> Callable[[Tensor], Tensor]:
    directions = scatter.directions.double()
    whitened = precision(directions)
    inverse = torch.linalg.pinv(whitened @ directions.T)

    def share(rows: Tensor) -> Tensor:
        along = rows @ whitened.T
        return torch.as_tensor((along @ inverse * along).sum(1) / (precision(rows) * rows).sum(1).clamp_min(1e-12))

    return share


def all_clues(evidence: Evidence) -> dict[str, list[Tensor]]:
    found: dict[str, list[Tensor]] = {"scatter": [], "class means": [], "weight updates": []}
    outsider, site = None, None
    for lineup in evidence.lineups:
        if outsider is None or site != lineup.batch.site:
            outsider, site = Outsider(evidence, lineup.batch.site), lineup.batch.site
        for name, scores in zip(
            found, (*outsider.statistics(lineup), outsider.updates(lineup) if evidence.rounds else None), strict=True
        ):
            found[name] += [] if scores is None else [scores]
    return {name: scores for name, scores in found.items() if scores}
