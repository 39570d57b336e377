"""The process that turns added slides into bags, apart from the one that answers the coordinator."""

import logging
import sys
import time
from pathlib import Path

from fedslide.client.cohorts.slide import Slide
from fedslide.client.daemon.folder import BAGS, SiteFolder, Trouble
from fedslide.common.errors import InputError
from fedslide.common.records import Record
from fedslide.common.supervisor import start_logging

log = logging.getLogger("fedslide.client.daemon.extractor")
RETRY_SECONDS = 60


class Intake(Record):
    """Slides that were added together."""

    task: str
    slides: tuple[Slide, ...]
    done: bool = False
    left_out: tuple[str, ...] = ()
    """Why each slide that gave no bag did not."""


def extract_intake(site: SiteFolder, number: int, device: str) -> None:
    from fedslide.client.cohorts.cohort import check_bags
    from fedslide.client.extraction.extract import with_bags

    intake = site.store.require(Intake, number)
    log.info("Extracting %d slides for %s.", len(intake.slides), intake.task)
    slides, left_out = with_bags(intake.slides, site.recipe(), device, site.path / BAGS)
    spec = check_bags(slides) if slides else None
    with site.store.transaction():
        if spec:
            site.ledger.add(
                intake.task, [s.replace(path=str(Path(s.path).relative_to(site.path))) for s in slides], spec
            )
        site.store.put(intake.replace(done=True, left_out=tuple(outcome.reason for outcome in left_out)), number)
    log.info("Extracted %d slides for %s, and left out %d.", len(slides), intake.task, len(left_out))


def main(folder: Path, device: str) -> None:
    """Wait for one intake, extract it and end, which gives the encoder's memory back."""
    start_logging()
    site, number = SiteFolder(folder), 1
    while not (intake := site.store.get(Intake, number)) or intake.done:
        if intake:
            number += 1
        else:
            time.sleep(0.5)
    try:
        extract_intake(site, number, device)
        site.store.delete(Trouble, "extraction")
    except (InputError, OSError) as error:
        log.error("Extraction cannot go on: %s", error)
        site.store.put(Trouble(text=f"Extraction cannot go on: {error}"), "extraction")
        time.sleep(RETRY_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
