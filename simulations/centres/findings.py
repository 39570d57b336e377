"""What the study of centres found: the contents of centres.json."""

from fedslide.common.storage.records import Record

ALL = "all centres"


class TransferRow(Record):
    """A row of the paper's Table 2."""

    method: str
    trained_on: str
    bacc: dict[str, float | None]
    """By the centre tested on, and over all of them."""


class FewShotPoint(Record):
    """A point of the paper's Figure 2."""

    new_centre: str
    shots: int
    at_new_centre: tuple[float, ...]
    at_the_others: tuple[float, ...]
    """bACC, for each seed."""


class Findings(Record):
    data: str
    synthetic: bool
    centres: tuple[str, ...]
    folds: tuple[int, ...]
    transfer: tuple[TransferRow, ...]
    few_shot: tuple[FewShotPoint, ...]
    centre_detection: dict[str, float | None]
    """For each method: how well a linear probe tells the centre from its embedding, within each class."""
