"""The interface of a sum, and what the two sides give it."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from fedslide.common.bags import Bag
from fedslide.common.privacy.clipping import Factors
from fedslide.common.questions.classes import ClassQuestion
from fedslide.common.settings import Settings
from fedslide.common.storage.tensor_records import Kinded, TensorRecord, check_tensor
from fedslide.common.sums.batches import Offer

P = TypeVar("P", bound=TensorRecord)
ROUNDING = 1.001


class Over(Enum):
    """The patients of a site that each subtotal covers."""

    CLASS = auto()
    """The training patients of one class of one batch."""
    BATCH = auto()
    VALIDATION = auto()
    """One fixed group of validation patients."""
    SITE = auto()
    """All that the site trains on."""


class Subtotal(TensorRecord):
    total: Tensor
    patients: int = 0
    task: str | None = None
    """None where tasks are mixed."""


class Total(TensorRecord):
    """A noised sum over all the sites."""

    values: Tensor
    noise: float
    """The standard deviation on each entry."""


class Answers(Protocol):
    """What a model makes of some slides. Rows follow the slides."""

    question: ClassQuestion

    def scores(self) -> Sequence[Tensor]:
        """Each head's `[slides, classes]`."""

    def log_probabilities(self) -> Tensor: ...

    def embeddings(self, unit: bool = True) -> Tensor:
        """Its network's."""

    def distances(self, task: str | None = None) -> Tensor:
        """From that task, or from the nearest. Zeros for a model that cannot tell."""


class Slides(NamedTuple):
    """Some of a site's slides, and the models that came with the request."""

    bags: Iterator[Bag]
    task: str | None
    labels: Tensor
    """Indices into the request's classes, or else the candidate's. Empty without either."""
    candidate: Answers | None
    release: Answers | None
    """The last release, where the candidate is to be compared with it."""
    rows: Callable[[], Tensor]
    """`[slides, D]`: each bag's mean row."""


def task_columns(slides: Slides, tasks: Sequence[str]) -> Tensor:
    """`[slides, tasks]`: one under each slide's own task."""
    assert slides.candidate
    options = slides.candidate.question.options
    return torch.tensor([[name.task == task for task in tasks] for name in options])[slides.labels].float()


class Expected(NamedTuple):
    """What the coordinator knows of the site that it screens."""

    offers: Sequence[Offer]
    """Of the batches asked about."""
    settings: Settings
    sites: int


class AnySum(Kinded, Generic[P]):
    """Its fields are the published values that it depends on. One that is no `Sum` bounds no patient's part."""

    over: ClassVar[Over]
    audited_as: ClassVar[str] = "Description"

    def check_request(self, features: int) -> None:
        """At a site, before any work. Raises ValueError."""

    def screen(self, subtotals: Sequence[P], expected: Expected) -> None:
        """At the coordinator, of one site's. Raises ValueError."""
        raise NotImplementedError


class Sum(AnySum[Subtotal]):
    """A patient's part is the mean of their slides' terms, cut to the length `bound`."""

    usual_length: ClassVar[float] = 1
    """The share of the bound that noise is set for. Patients pay by length, and short parts save up for long ones."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def bound(self) -> float:
        raise NotImplementedError

    def terms(self, slides: Slides) -> Tensor:
        """`[slides, *shape]`. A slide's term may depend only on that slide, and on what was published."""
        raise NotImplementedError

    def factors(self, slides: Slides) -> Factors:
        """The terms as outer products. A sum that is only ever noised may give these instead, to save memory."""
        terms = self.terms(slides).reshape(len(slides.labels), -1)
        return [(torch.ones(len(terms), 1), terms)]

    def is_possible(self, mean: Tensor) -> bool:
        """Whether a mean over patients could be so, beyond keeping to the bound."""
        return True

    def screen(self, subtotals: Sequence[Subtotal], expected: Expected) -> None:
        counts = [count for offer in expected.offers for count in offer.patients.values()]
        if self.over == Over.VALIDATION:
            # A tenth of patients are for validation. A site that claimed many more would decide the gate alone.
            if sum(subtotal.patients for subtotal in subtotals) > sum(counts) / 2 + 20:
                raise ValueError("it has more validation patients than its batches allow")
        elif len(subtotals) != len(counts if self.over == Over.CLASS else expected.offers):
            raise ValueError(f"its {self.kind} are not of the batches asked for")
        elif self.over == Over.CLASS and [subtotal.patients for subtotal in subtotals] != counts:
            raise ValueError("its counts are not those announced")
        for subtotal in subtotals:
            check_tensor(f"the sum of {self.kind}", subtotal.total, *self.shape)
            mean = subtotal.total.double() / max(subtotal.patients, 1)
            if subtotal.patients < 1 or mean.norm() > ROUNDING * self.bound or not self.is_possible(mean):
                raise ValueError(f"its {self.kind} are impossible")
