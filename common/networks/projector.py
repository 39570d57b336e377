"""SCDA's network: a bag's mean, projected to a unit vector. Without the projection it is MI-SimpleShot's."""

from torch import nn
from torch.nn.functional import normalize

from fedslide.common.bags import Stack, scale_rows
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.networks.classifier import PLAIN, Architecture, Classifier, Output, Pass

HIDDEN_PER_OUTPUT = 4


class MeanPooling(Classifier):
    needs_only_the_mean = True

    def __init__(self, architecture: Architecture, classes: int) -> None:
        super().__init__(architecture, classes)
        self.project = nn.Sequential()

    @classmethod
    def sizes(cls, spec: FeatureSpec, width: int | None) -> tuple[int, int]:
        return spec.width, 0

    def forward(self, stack: Stack, wanted: Pass = PLAIN) -> Output:
        # Padding is zero and the length is scaled away, so the sum serves as the mean.
        total = (stack.regions if wanted.emphasis is None else stack.regions * wanted.emphasis[..., None]).sum(1)
        slides = normalize(self.project(self.magnified(scale_rows(total))))
        return self.output(slides, slides[:, None])


class Projector(MeanPooling):
    def __init__(self, architecture: Architecture, classes: int) -> None:
        super().__init__(architecture, classes)
        hidden = HIDDEN_PER_OUTPUT * architecture.width
        self.project.extend(
            [nn.Linear(architecture.features, hidden), nn.ReLU(), nn.Linear(hidden, architecture.width)]
        )

    @classmethod
    def sizes(cls, spec: FeatureSpec, width: int | None) -> tuple[int, int]:
        return Classifier.sizes(spec, width)
