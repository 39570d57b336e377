"""BuRo, the break-up and reorganise replay buffer: regions of sealed slides, with a quota for each class."""

from collections.abc import Iterable, Sequence

from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.methods.protocol import Buffer


class BuRo(Buffer):
    def restock(
        self, stored: Iterable[ClassBuffer], offered: Iterable[ClassBuffer], capacity: int
    ) -> list[ClassBuffer]:
        """Memory stays near twice the capacity on the way."""
        by_class = {buffer.name: [buffer] for buffer in stored}
        pending = 0
        for buffer in offered:
            by_class.setdefault(buffer.name, []).append(buffer)
            pending += len(buffer)
            if pending > capacity:
                by_class, pending = {kept.name: [kept] for kept in _within(capacity, by_class.values())}, 0
        return _within(capacity, by_class.values())


def _within(capacity: int, classes: Iterable[Sequence[ClassBuffer]]) -> list[ClassBuffer]:
    """Equal quotas, with what a small class leaves unused going to the larger ones."""
    buffers = sorted(map(ClassBuffer.joined, classes), key=lambda buffer: (len(buffer), buffer.name))
    kept = []
    for index, buffer in enumerate(buffers):
        kept.append(buffer.trimmed(capacity // (len(buffers) - index)))
        capacity -= len(kept[-1])
    return kept
