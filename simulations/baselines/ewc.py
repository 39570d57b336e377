"""EWC (Kirkpatrick et al., 2017): hold each weight near its past values, as firmly as it mattered to past slides."""

import torch
from torch import Tensor

from fedslide.common.bags import Stack
from fedslide.common.methods.protocol import Lesson, Step
from fedslide.common.settings import Settings
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.simulations.baselines.finetune import Finetune

FISHER_SLIDES = 100


class Springs(TensorRecord):
    """By parameter, sums over stages. The paper's one penalty for each task adds up to one with these sums."""

    fisher: dict[str, Tensor]
    fisher_times_weights: dict[str, Tensor]


class EWC(Finetune):
    defaults = Settings(rounds=10, learning_rate=1e-3, penalty_weight=100)
    when_pooled = {"learning_rate": 2e-4, "penalty_weight": 10_000}

    def gradient(self, step: Step) -> Tensor:
        """Of the loss plus `penalty_weight / 2 * fisher * (weights - past weights) ** 2`."""
        gradient = super().gradient(step)
        if springs := step.kept(Springs):
            start = 0
            for name, parameter in step.network.named_parameters():
                fisher = springs.fisher[name]  # The head has grown since, at its end.
                pull = fisher * parameter.detach().flatten()[: len(fisher)] - springs.fisher_times_weights[name]
                gradient[start : start + len(fisher)].add_(pull, alpha=step.settings.penalty_weight)
                start += parameter.numel()
        return gradient

    def keep(self, lesson: Lesson) -> Springs:
        """The diagonal of the Fisher information, with each slide's label drawn from the network's own answer."""
        parameters = dict(lesson.network.named_parameters())
        fisher = {name: parameter.new_zeros(parameter.numel()) for name, parameter in parameters.items()}
        chosen = lesson.rng.permutation(len(lesson.labels))[:FISHER_SLIDES].tolist()
        for bag in map(lesson.bag, chosen):
            bag = bag.select(torch.from_numpy(lesson.rng.permutation(len(bag))[: lesson.settings.max_regions]))
            answer = lesson.network(Stack.of([bag], bag.regions.device)).logits[0].log_softmax(0)
            label = (answer.detach().cpu().numpy() + lesson.rng.gumbel(size=len(answer))).argmax()
            slopes = torch.autograd.grad(answer[label], list(parameters.values()), materialize_grads=True)
            for total, slope in zip(fisher.values(), slopes, strict=True):
                total.add_(slope.flatten().square(), alpha=1 / len(chosen))
        weighted = {name: fisher[name] * parameter.detach().flatten() for name, parameter in parameters.items()}
        if past := lesson.kept(Springs):
            for name, earlier in past.fisher.items():
                fisher[name][: len(earlier)] += earlier
                weighted[name][: len(earlier)] += past.fisher_times_weights[name]
        return Springs(fisher=fisher, fisher_times_weights=weighted)
