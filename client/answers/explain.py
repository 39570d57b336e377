"""Finding a bag's slide, and drawing what its answer rests on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import starmap
from pathlib import Path

from torch import Tensor

from fedslide.client.answers.files import Grounds
from fedslide.client.answers.geometry import Geometry, read_geometry
from fedslide.client.answers.heatmaps import Pictures, remove_heatmap, write_heatmap
from fedslide.client.answers.judge import Answer
from fedslide.client.cohorts.listing import SLIDE_SUFFIXES, files_by_id, is_bag
from fedslide.client.extraction.bag_folder import Source
from fedslide.client.slides.scan import Scan
from fedslide.common.release.scorer import Scorer
from fedslide.common.runtime.devices import usable_cores
from fedslide.common.runtime.errors import InputError
from fedslide.common.runtime.threads import overlapped
from fedslide.common.tasks.task import ClassName

ANY_MPP = 0.5
MAX_DRAWERS = 4
_Weighed = tuple[Answer, tuple[Geometry, Tensor] | None]


def find_slides(sources: Sequence[Source], folder: Path | None) -> dict[str, Path]:
    """By id: the slides given, those in `folder`, or else those of a cohort whose `features` the bags are in."""
    cohorts = {source.path.parent.parent for source in sources if source.path.parent.name == "features"}
    folders = [folder] if folder else [cohort / "slides" for cohort in sorted(cohorts) if (cohort / "slides").is_dir()]
    found = {slide_id: files[0] for slide_id, files in files_by_id(folders, SLIDE_SUFFIXES).items() if len(files) == 1}
    return found | {source.slide_id: source.path for source in sources if not is_bag(source.path)}


@dataclass
class Explainer:
    """Writes a heatmap under `out` for each answered bag that has coordinates."""

    scorer: Scorer
    slides: Mapping[str, Path]
    out: Path
    mpp: float | None
    wanted: bool
    pictures: dict[str, Pictures] = field(default_factory=dict)

    def __call__(self, answers: Iterable[tuple[Answer, Grounds | None]]) -> Iterator[Answer]:
        """The answers, with a note of anything that could not be drawn. Drawing goes on beside the model's work."""
        return overlapped(self._draw, starmap(self._weigh, answers), min(usable_cores(), MAX_DRAWERS))

    def _weigh(self, answer: Answer, grounds: Grounds | None) -> _Weighed:
        if not (self.wanted and grounds and (geometry := read_geometry(grounds.file))):
            return answer, None
        assert answer.log_probabilities is not None
        label = self.scorer.model.classes.index(_guess(answer))
        scores = self.scorer.relevance(grounds.bag, grounds.descriptors, answer.log_probabilities, label)
        return answer, (geometry, scores)

    def _draw(self, weighed: _Weighed) -> Answer:
        answer, regions = weighed
        name = answer.slide_id
        folder = self.out / (name if name.strip(".") else f"_{name}")  # A file called "...h5" has the id "..".
        if folder.exists():
            remove_heatmap(folder)
        if regions is None:
            return answer
        with ExitStack() as closing:
            scan, geometry, note = _placed(regions[0], self.slides.get(name), self.mpp, closing)
            self.pictures[name] = write_heatmap(folder, geometry, regions[1].numpy(), str(_guess(answer)), scan)
        return answer.noting(note)


def _guess(answer: Answer) -> ClassName:
    return ClassName(answer.predicted_task or "", answer.predicted_label or "")


def _placed(
    geometry: Geometry, slide: Path | None, mpp: float | None, closing: ExitStack
) -> tuple[Scan | None, Geometry, str]:
    if slide is None:
        if geometry.in_microns and mpp is None:
            return None, geometry, "Its coordinates are in microns, so GeoJSON needs --slides or --mpp."
        return None, geometry.in_pixels(mpp or ANY_MPP), ""
    try:
        scan = closing.enter_context(Scan(slide, mpp if geometry.in_microns else ANY_MPP))
    except InputError as error:
        return None, geometry, f"The heatmap is drawn without its slide. {error}"
    geometry, bounds = geometry.in_pixels(scan.mpp[0]), scan.bounds
    if (
        geometry.corners.max(0) > (bounds.x + bounds.width + geometry.side, bounds.y + bounds.height + geometry.side)
    ).any():
        return None, geometry, f"Its regions do not fit on {slide.name}, so the heatmap is drawn without that slide."
    return scan, replace(geometry, origin=(bounds.x, bounds.y)), ""
