"""What a hospital engineer wants to know."""

import time
from collections.abc import Iterator

from fedslide.client.batches.records import Batch, Lost, Notices, Progress, Seal, TakenBack, Trouble
from fedslide.client.batches.withheld import withheld
from fedslide.client.daemon.extractor import EXTRACTING, Intake
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.home.basis import HomeSummary, is_stale
from fedslide.client.privacy import standing
from fedslide.client.privacy.standing import PeerStatus, Uncovered
from fedslide.common.daemon import health
from fedslide.common.daemon.supervisor import daemon_is_running
from fedslide.common.storage.records import Record

HEARD_RECENTLY = 60
MISSING_COUNTER = "The counter of privacy spending is missing. `fedslide site run` says what to do."


class BatchStatus(Record):
    number: int
    task: str
    patients: dict[str, int]
    state: str


class WaitingStatus(Record):
    task: str
    label: str
    slides: int
    reason: str


class Status(Record):
    name: str
    running: bool
    connected: bool
    coordinator: str
    release: int
    stage: int | None
    round: int | None
    epsilon: float | None
    """Each patient's budget. None where the site has chosen no noise."""
    epsilon_spent: float
    """The most that any one patient has spent, on sums under noise."""
    peers: tuple[PeerStatus, ...]
    uncovered: Uncovered
    uncovered_releases: tuple[int, ...]
    """Those that this site holds, and that have sums without noise in them."""
    home_patients: int | None
    """In the home model. 0 where the site uses the release, and None until the model is up to date."""
    batches: tuple[BatchStatus, ...]
    waiting: tuple[WaitingStatus, ...]
    notices: tuple[str, ...]
    """From the coordinator."""
    problems: tuple[str, ...]


def read_status(site: SiteFolder) -> Status:
    store, running = site.store, daemon_is_running(site.path)
    progress = site.registry.progress()
    in_stage = progress.stage > progress.release
    waiting = [WaitingStatus(**entry._asdict()) for entry in withheld(site.registry)]
    intakes = store.all(Intake)
    waiting += [
        WaitingStatus(task=intake.task, label="", slides=len(intake.slides), reason=_extraction(site, running))
        for intake in intakes
        if not intake.done
    ]
    home, lost = store.get(HomeSummary), [MISSING_COUNTER] * standing.counter_is_missing(store, site.key)
    heard = time.time() - progress.heard < HEARD_RECENTLY or in_stage
    return Status(
        name=site.registry.profile.name,
        running=running,
        connected=running and heard and not store.has(Trouble, "contact"),
        coordinator=site.invitation.address,
        release=progress.release,
        stage=progress.stage if in_stage else None,
        round=progress.round if in_stage else None,
        epsilon=site.registry.profile.epsilon,
        epsilon_spent=standing.epsilon_spent(store, site.key),
        peers=standing.peers_of(store),
        uncovered=standing.uncovered(store),
        uncovered_releases=site.registry.uncovered_releases(),
        home_patients=None if is_stale(site.registry) or not home else home.patients,
        batches=tuple(_batches(site, progress)),
        waiting=tuple(waiting),
        notices=(store.get(Notices) or Notices()).texts,
        problems=(
            *(trouble.text for trouble in store.all(Trouble)),
            *lost,
            *health.problems(site.path),
            *_left_out(intakes),
        ),
    )


def _left_out(intakes: list[Intake]) -> list[str]:
    """Why slides gave no bag, unless they have been added again since."""
    reasons: dict[str, str] = {}
    for intake in intakes:
        again = {slide.slide_id for slide in intake.slides}
        reasons = {name: why for name, why in reasons.items() if name not in again} | intake.left_out
    return list(reasons.values())


def _extraction(site: SiteFolder, running: bool) -> str:
    if not running:
        return "to be extracted once the daemon runs"
    return f"being extracted; {sum(1 for _ in (site.path / EXTRACTING).glob('*/*/*.h5'))} are done"


def _batches(site: SiteFolder, progress: Progress) -> Iterator[BatchStatus]:
    for batch in site.store.all(Batch):
        if seal := site.store.get(Seal, batch.number):
            state = f"in release {seal.release}"
        else:
            state = f"in stage {progress.stage}" if batch.number in progress.batches else "waiting for a stage"
        yield BatchStatus(number=batch.number, task=batch.task, patients=batch.counts(), state=state)
    for lost in site.store.all(Lost):
        state = f"in the model, but lost here in a restore: add its {lost.slides} slides again, or take it back"
        yield BatchStatus(number=lost.batch.number, task=lost.batch.task, patients={}, state=state)
    for index, batch in enumerate(record.batch for record in site.store.all(TakenBack)):
        state = "taken back" if index < progress.told_taken_back else "taken back; the coordinator has yet to hear"
        state = state if batch.task else "lost in a restore, and so taken back: add its slides again"
        yield BatchStatus(number=batch.number, task=batch.task, patients=batch.counts(), state=state)
