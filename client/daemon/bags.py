"""The site's own copies of its bags, which outlive the cohort's folder: validation bags are read at every stage."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from fedslide.client.cohorts.bag_files import BagFile
from fedslide.client.cohorts.checking import check_bags
from fedslide.client.cohorts.listing import BAG_SUFFIXES
from fedslide.client.cohorts.slide import Slide
from fedslide.client.daemon.folder import BAGS
from fedslide.common.daemon.state_folder import PRIVATE
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.output.progress import tracked
from fedslide.common.storage.files import make_folder, written_aside


def checked_and_named(
    site: Path, slides: Sequence[Slide], declared: str | None = None
) -> tuple[FeatureSpec, list[Slide]]:
    """The bags' feature spec, and the slides with the paths that the site's copies will have.

    A bag is named by its features. So none is ever overwritten, and a slide is known again under any id.
    """
    names: list[str] = []

    def name(found: BagFile) -> None:
        digest = hashlib.sha256(found.bag.regions.contiguous().numpy().data)
        digest.update(str(found.spec.patches).encode())
        names.append(f"{BAGS}/{digest.hexdigest()[:32]}")

    spec, suffixes = check_bags(slides, declared, name), dict[str, str]()
    for stem, slide in zip(names, slides, strict=True):
        kept = (suffix for suffix in BAG_SUFFIXES if (site / f"{stem}{suffix}").exists())
        suffixes.setdefault(stem, next(kept, Path(slide.path).suffix.lower()))
    return spec, [slide.replace(path=stem + suffixes[stem]) for stem, slide in zip(names, slides, strict=True)]


def copy_bags(site: Path, slides: Sequence[Slide], named: Sequence[Slide]) -> None:
    make_folder(site / BAGS, mode=0o700)
    for slide, own in zip(tracked(slides, "Copying bags"), named, strict=True):
        if not (site / own.path).exists():
            with written_aside(site / own.path) as aside:
                aside.touch(mode=PRIVATE)
                shutil.copyfile(slide.path, aside)
