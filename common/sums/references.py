"""What a finished network and its Gaussians make of the patients that they were fitted to."""

from torch import Tensor

from fedslide.common.sums.protocol import ROUNDING, Over, Slides, Sum


class Embeddings(Sum):
    """Unit slide embeddings. Their class means are the PPGD references."""

    kind, over, audited_as = "references", Over.CLASS, "Assessment"
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def bound(self) -> float:
        return ROUNDING

    def terms(self, slides: Slides) -> Tensor:
        assert slides.candidate
        return slides.candidate.embeddings()


class Distances(Sum):
    """From a slide's own task."""

    kind, over, audited_as = "distances", Over.BATCH, "Assessment"

    @property
    def shape(self) -> tuple[int, ...]:
        return (1,)

    @property
    def bound(self) -> float:
        return 30

    def terms(self, slides: Slides) -> Tensor:
        assert slides.candidate
        return slides.candidate.distances(slides.task)[:, None]
