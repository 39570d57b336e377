"""What a consortium lead wants to know."""

from pathlib import Path

from fedslide.common.daemon import health
from fedslide.common.daemon.identity import fingerprint
from fedslide.common.daemon.supervisor import daemon_is_running
from fedslide.common.exchange.joining import Invitation
from fedslide.common.storage.records import Record
from fedslide.common.tasks.task import Task
from fedslide.server.history import decisions
from fedslide.server.history.lineage import withdrawn
from fedslide.server.history.records import (
    Activity,
    Federation,
    Hold,
    Member,
    ReleaseNote,
    TaskScore,
    Waiting,
    open_stage,
)

TOO_FEW = "too few patients"


class SiteStatus(Record):
    name: str
    connected: bool
    revoked: bool
    key: str


class StageStatus(Record):
    number: int
    round: int
    """Rounds finished."""
    rounds: int
    batches: tuple[str, ...]
    awaited: tuple[str, ...]
    epsilon: float | None
    """What its noise is set for."""
    warning: str


class ReleaseStatus(Record):
    number: int
    batches: tuple[str, ...]
    scores: dict[str, TaskScore | str]
    unchecked: tuple[str, ...]
    """The tasks that neither passed nor blocked the gate, for lack of validation patients."""
    withdrawn: tuple[str, ...]
    """The withdrawn batches that it still holds."""
    remark: str
    private: bool
    epsilon: float | None


class Status(Record):
    running: bool
    address: str
    release: int
    private: bool
    """The newest release holds only noised sums."""
    sites: tuple[SiteStatus, ...]
    tasks: dict[str, tuple[str, ...]]
    stage: StageStatus | None
    waiting: tuple[Waiting, ...]
    held: tuple[Hold, ...]
    releases: tuple[ReleaseStatus, ...]
    problems: tuple[str, ...]


def _is_private(note: ReleaseNote | None) -> bool:
    return bool(note and note.privacy and note.privacy.complete)


def read_status(folder: Path) -> Status:
    store, running = decisions.open_coordinator(folder), daemon_is_running(folder)
    activity, stage = store.get(Activity) or Activity(), open_stage(store)
    connected = activity.connected if running else ()
    stage_status, gone = None, withdrawn(store)
    if stage:
        stage_status = StageStatus(
            number=stage.number,
            round=activity.round,
            rounds=store.require(Federation).settings.rounds if activity.rounds is None else activity.rounds,
            epsilon=None if stage.epsilons is None else stage.epsilon,
            warning=activity.warning,
            batches=tuple(f"{batch.name} ({batch.offer.task})" for batch in stage.batches),
            awaited=activity.awaited if running else (),
        )
    return Status(
        running=running,
        address=store.require(Invitation).address,
        release=store.last(ReleaseNote),
        private=_is_private(store.get(ReleaseNote, store.last(ReleaseNote))),
        sites=tuple(
            SiteStatus(
                name=m.name,
                connected=m.name in connected and not m.revoked,
                revoked=m.revoked,
                key=fingerprint(m.public_key),
            )
            for m in store.all(Member)
        ),
        tasks={task.name: tuple(task.classes) for task in store.all(Task)},
        stage=stage_status,
        waiting=activity.waiting,
        held=tuple(store.all(Hold)),
        problems=(*health.problems(folder), *decisions.doubts(store)),
        releases=tuple(
            ReleaseStatus(
                number=note.number,
                batches=tuple(str(batch.name) for batch in note.batches),
                scores={task: score or TOO_FEW for task, score in note.scores.items()},
                unchecked=tuple(task for task, score in note.scores.items() if not score),
                withdrawn=tuple(map(str, sorted(note.reached_by & gone))),
                remark=note.remark,
                private=_is_private(note),
                epsilon=note.privacy.epsilon if note.privacy else None,
            )
            for note in store.all(ReleaseNote)
        ),
    )
