"""The site's own copies of its bags, which outlive the cohort's folder: validation bags are read at every stage."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.cohorts.slide import Slide
from fedslide.client.daemon.folder import BAGS
from fedslide.client.listing import BAG_SUFFIXES
from fedslide.common.files import make_folder, written_aside
from fedslide.common.progress import tracked
from fedslide.common.state_folder import PRIVATE


def keep_bags(site: Path, slides: Sequence[Slide], copy: bool = True) -> list[Slide]:
    """A bag is named by its features. So none is ever overwritten, and a slide is known again under any id."""
    folder, kept = make_folder(site / BAGS, mode=0o700), []
    for slide in tracked(slides, "Copying bags"):
        source = Path(slide.path)
        bag, spec = read_bag(source)
        name = hashlib.sha256(bag.regions.numpy().tobytes() + str(spec.patches).encode()).hexdigest()[:32]
        own = next((path for suffix in BAG_SUFFIXES if (path := folder / f"{name}{suffix}").exists()), None)
        path = own or folder / f"{name}{source.suffix.lower()}"
        if copy and not own:
            with written_aside(path) as aside:
                aside.touch(mode=PRIVATE)
                shutil.copyfile(source, aside)
        kept.append(slide.replace(path=str(path.relative_to(site))))
    return kept
