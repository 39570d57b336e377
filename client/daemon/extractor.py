"""The process that turns added slides into bags, apart from the one that answers the coordinator."""

import logging
import shutil
import sys
import time
from pathlib import Path

from fedslide.client.batches.records import Trouble
from fedslide.client.cohorts.slide import Slide
from fedslide.client.daemon.folder import SiteFolder
from fedslide.common.daemon.supervisor import start_logging
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.records import Record

log = logging.getLogger("fedslide.client.daemon.extractor")
RETRY_SECONDS = 60
EXTRACTING = "extracting"


class Intake(Record):
    """Slides that were added together."""

    task: str
    slides: tuple[Slide, ...]
    done: bool = False
    left_out: dict[str, str] = {}
    """Why each slide that gave no bag did not, by its id."""


def extract_intake(site: SiteFolder, number: int, device: str) -> None:
    from fedslide.client.daemon.bags import checked_and_named, copy_bags
    from fedslide.client.extraction.extract import with_bags

    intake, workshop = site.store.require(Intake, number), site.path / EXTRACTING / str(number)
    log.info("Extracting %d slides for %s.", len(intake.slides), intake.task)
    slides, left_out = with_bags(intake.slides, site.recipe(), device, workshop)
    failed = {outcome.slide_id for outcome in left_out}
    if gone := [slide.path for slide in intake.slides if slide.slide_id in failed and not Path(slide.path).exists()]:
        raise InputError(f"{gone[0]} is missing. Put it back, or give up with `fedslide site drop`.")
    spec, kept = checked_and_named(site.path, slides) if slides else (None, [])
    copy_bags(site.path, slides, kept)
    with site.store.transaction():
        if not site.store.require(Intake, number).done:  # It may have been dropped meanwhile.
            if spec:
                site.registry.add(intake.task, kept, spec)
            site.store.put(
                intake.replace(done=True, left_out={each.slide_id: each.reason for each in left_out}), number
            )
    shutil.rmtree(workshop)
    log.info("Extracted %d slides for %s, and left out %d.", len(slides), intake.task, len(left_out))


def pending(site: SiteFolder) -> dict[int, Intake]:
    return {number: intake for number, intake in enumerate(site.store.all(Intake), 1) if not intake.done}


def main(folder: Path, device: str) -> None:
    """Wait for slides, extract them and end, which gives the encoder's memory back."""
    start_logging()
    site = SiteFolder(folder)
    newest, trouble = site.store.last(Intake), None
    if not pending(site):
        site.store.delete(Trouble, "extraction")
        while site.store.last(Intake) == newest:
            time.sleep(0.5)
    for number in pending(site):
        try:
            extract_intake(site, number, device)
        except Exception as error:  # One intake's trouble, such as a full GPU, must not hold up the next.
            trouble = Trouble(
                text=f"Extraction cannot go on: {error if isinstance(error, InputError) else repr(error)}"
            )
            log.error("%s", trouble.text)
            site.store.put(trouble, "extraction")
    if trouble:
        time.sleep(RETRY_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
