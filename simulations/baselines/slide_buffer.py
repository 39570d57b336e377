"""The rehearsal baselines' memory: a few whole slides at each site."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from fedslide.common.bags import Bag
from fedslide.common.methods.protocol import Buffer, Examples, Lesson, Step
from fedslide.common.networks.inference import run_network
from fedslide.common.storage.tensor_records import TensorRecord


class KeptSlide(TensorRecord):
    label: int
    key: float
    """Random. Within a class the lowest stay, which makes a reservoir."""
    regions: Tensor
    patches: Tensor | None
    logits: Tensor
    """Over the classes known when it was kept."""


class SlideBuffer(TensorRecord):
    slides: tuple[KeptSlide, ...]


class WholeSlides(Buffer):
    """Classes take turns to fill the buffer, because a plain reservoir of thirty slides would miss the small ones."""

    def keep(self, lesson: Lesson) -> SlideBuffer:
        old = buffer.slides if (buffer := lesson.kept(SlideBuffer)) else ()
        labels = [*(slide.label for slide in old), *lesson.labels]
        keys = [*(slide.key for slide in old), *lesson.rng.random(len(lesson.labels)).tolist()]
        turns: Counter[int] = Counter()
        queue = []
        for index in sorted(range(len(keys)), key=keys.__getitem__):
            turns[labels[index]] += 1
            queue.append((turns[labels[index]], keys[index], index))

        def slide(index: int) -> KeptSlide:
            if index < len(old):
                return old[index]
            bag = lesson.bag(index - len(old))
            logits = run_network(lesson.network, [bag]).logits[0]
            return KeptSlide(
                label=labels[index], key=keys[index], regions=bag.regions, patches=bag.patches, logits=logits
            )

        return SlideBuffer(slides=tuple(slide(index) for *_, index in sorted(queue)[: lesson.settings.buffer_slides]))


class WholeSlidesAtOnce(WholeSlides):
    """A stage's own slides are in the buffer before its rounds."""

    def keep_early(self, lesson: Lesson) -> SlideBuffer:
        return self.keep(lesson)


def recall(step: Step, count: int) -> tuple[Examples, Sequence[KeptSlide]]:
    """Up to `count` different slides from the site's buffer."""
    slides = buffer.slides if (buffer := step.kept(SlideBuffer)) else ()
    drawn = [slides[index] for index in step.rng.permutation(len(slides))[:count]]
    return step.sampled([Bag(slide.regions, slide.patches) for slide in drawn], [slide.label for slide in drawn]), drawn
