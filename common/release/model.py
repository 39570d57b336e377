"""A release: one safetensors file that holds all that prediction needs."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import model_validator
from safetensors import SafetensorError

from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.heads.protocol import Head
from fedslide.common.heads.table import HEADS
from fedslide.common.networks.table import Network
from fedslide.common.privacy.accountant import Promise
from fedslide.common.release.abstention import Thresholds
from fedslide.common.release.familiarity import TaskShape
from fedslide.common.release.fusion import Fusion
from fedslide.common.runtime.errors import InputError, NotInstalledError
from fedslide.common.storage.files import write_file
from fedslide.common.storage.tensor_records import KIND, WITH_KIND, TensorRecord, one_of
from fedslide.common.sums.batches import BatchName
from fedslide.common.tasks.task import ClassName, Task


class Model(TensorRecord):
    format: Literal[2] = 2
    method: str
    release: int
    synthetic: bool = False
    spec: FeatureSpec
    tasks: tuple[Task, ...]
    classes: tuple[ClassName, ...]
    patients: tuple[int, ...]
    """The training patients of each class. Under noise they are noised too."""
    batches: tuple[BatchName, ...]
    contributors: tuple[str, ...]
    """Every site whose updates reached the weights."""
    heads: tuple[Annotated[Head, one_of(HEADS, "head"), WITH_KIND], ...]
    fusion: Fusion = Fusion()
    shapes: tuple[TaskShape, ...] = ()
    """In the order of `tasks`. A method without cohort statistics has none, and finds no slide unfamiliar."""
    thresholds: Thresholds = Thresholds()
    calibrated: bool = False
    privacy: Promise | None = None
    """None for a release without noise."""
    local: bool = False
    """Adapted to one hospital. It holds those patients' data, and must stay there."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        """It had a field for each of two heads, and the first one's share."""
        if not isinstance(fields, dict) or fields.get("format") != 1:
            return fields
        heads = [{KIND: kind, **head} for kind in ("network", "closed_form") if (head := fields.pop(kind))]
        share = fields["fusion"].pop("hit_share")
        fields["fusion"]["shares"] = (share, 1 - share) if len(heads) == 2 else (1.0,)
        return fields | {"format": 2, "heads": heads}

    @property
    def network(self) -> Network | None:
        """That of the head which has one."""
        heads: tuple[object, ...] = self.heads
        return next((head for head in heads if isinstance(head, Network)), None)

    def check(self) -> None:
        """Raises ValueError unless its parts fit one another."""
        classes, width = len(self.classes), self.spec.width
        known = {ClassName(task.name, label) for task in self.tasks for label in task.classes}
        rows = [rows for shape in self.shapes for rows in (shape.means, shape.directions)]
        if not (
            len({head.kind for head in self.heads}) == len(self.heads) == len(self.fusion.shares) > 0
            and classes == len(self.patients) == len(known.intersection(self.classes)) > 0
            and all(head.fits(classes, width) for head in self.heads)
            and [shape.task for shape in self.shapes] in ([], [task.name for task in self.tasks])
            and all(part.shape[1:] == (width,) and part.dtype == torch.float32 for part in rows)
            and self.is_finite()
        ):
            raise ValueError("the model's parts do not fit one another, or are not finite")

    def save(self, path: Path) -> None:
        write_file(path, self.to_bytes(), 0o600 if self.local else 0o666)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            model = cls.from_bytes(path.read_bytes())
            model.check()
            return model
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Give the path of a model's .safetensors file.") from None
        except NotInstalledError as error:
            raise InputError(f"{path}: {error}") from None
        except (SafetensorError, KeyError, ValueError, TypeError, IndexError, RuntimeError):
            raise InputError(
                f"{path} is not a model that this version of fedslide can read. It may be damaged, another "
                "program's file, or from a newer fedslide: copy it again, or upgrade."
            ) from None
