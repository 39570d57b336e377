"""The interface of a question. It loads no PyTorch, since `site status` reads labels too."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from fedslide.common.questions.scores import Floats

if TYPE_CHECKING:
    from torch import Tensor


class Question(ABC):
    """Something asked of patients. A model's `outputs` for it are `[..., slides, numbers]`."""

    @abstractmethod
    def read(self, cell: str) -> object:
        """The answer that a table's cell gives, or None if it gives none."""

    @abstractmethod
    def losses(self, outputs: "Tensor", truth: "Tensor") -> "Tensor":
        """`[..., slides]`: the negative log-likelihood of each true answer."""

    @abstractmethod
    def scores(self, outputs: Floats, truth: Any, weights: Floats) -> dict[str, Floats]:
        """By name, each `[resamples]`, with each slide counted `weights [resamples, slides]` times."""

    @abstractmethod
    def word(self, outputs: "Tensor") -> dict[str, float]:
        """One slide's answer, as people read it."""
