"""What several benchmarks share."""

import argparse
from collections.abc import Sequence

import numpy as np
import torch

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.slide import Slide
from fedslide.common.model import Model
from fedslide.common.questions.scores import accuracy, balanced_accuracy
from fedslide.common.release.scorer import Scorer

CPU = torch.device("cpu")


def parser_for(docstring: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter)


def accuracies(model: Model, slides: Sequence[Slide], cache: Cache) -> tuple[float, float]:
    """ACC and bACC."""
    answers = BagLoader(cache).answers(Scorer(model, CPU), slides).log_probabilities().argmax(1)
    predicted = np.array([str(model.classes[answer]) for answer in answers.tolist()])
    truth = np.array([str(slide.class_name) for slide in slides])
    return accuracy(predicted, truth), balanced_accuracy(predicted, truth)
