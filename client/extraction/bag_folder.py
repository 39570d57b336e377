"""A folder of bags that several processes fill at once, and that a killed one leaves in good order."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock
from pydantic import BeforeValidator

from fedslide.client.cohorts.listing import id_of, parts_of, printable
from fedslide.common.encoders.feature_spec import FeatureSpec, Origin
from fedslide.common.runtime.errors import refuse
from fedslide.common.storage.files import make_folder, stamp, write_file
from fedslide.common.storage.hdf5 import open_hdf5
from fedslide.common.storage.records import Record


@dataclass(frozen=True)
class Source:
    slide_id: str
    path: Path
    mpp: float | None = None

    @cached_property
    def stamp(self) -> str:
        """It changes with the slide's files, and with the resolution that the user gave."""
        try:
            return f"{stamp(parts_of(self.path))} {self.mpp}"
        except OSError:
            return "unreadable"


class Outcome(Record):
    slide_id: str
    status: Literal["ok", "empty", "failed"]
    regions: int = 0
    reason: Annotated[str, BeforeValidator(printable)] = ""


class Note(Record):
    """What became of a slide, for other processes and later runs."""

    outcome: Outcome
    origin: Origin
    source: str
    path: str
    time: float


class BagFolder:
    def __init__(self, path: Path, origin: Origin) -> None:
        self.path, self.origin = make_folder(path), origin
        self._work = make_folder(path / ".work")
        make_folder(path / "tissue")
        self._opened = time.time()

    def bag(self, slide_id: str) -> Path:
        return self.path / f"{slide_id}.h5"

    def picture(self, slide_id: str) -> Path:
        return self.path / "tissue" / f"{slide_id}.jpg"

    def work_file(self, slide_id: str, suffix: str) -> Path:
        return self._work / f"{hashlib.sha256(slide_id.encode(errors='replace')).hexdigest()[:24]}.{suffix}"

    def lock(self, slide_id: str) -> FileLock:
        """The system drops it when its process dies, so a killed run leaves no claim behind."""
        return FileLock(self.work_file(slide_id, "lock"), thread_local=False)

    def check_nothing_is_lost(self, sources: Sequence[Source], overwrite: bool = False) -> None:
        """Refuse a run that would leave two kinds of features in the folder, or overwrite any unasked."""
        replaced, problems = {self.bag(source.slide_id): source for source in sources}, []
        for source in sources:
            note = self._note(self.work_file(source.slide_id, "json"))
            if note and note.outcome.status == "ok" and self.bag(source.slide_id).exists():
                other = Path(note.path)
                if other.exists() and other != source.path.resolve() and note.source != source.stamp:
                    problems.append(
                        f"{source.path} and {other}, which is extracted here, have the same slide id. Rename one."
                    )
        renamed: dict[Path, Path] = {}
        for path in sorted(self.path.glob("*.h5")):
            try:
                spec, attributes = _read_stamps(path)
            except OSError:  # Damaged, and so no loss.
                continue
            if spec is None:
                problems.append(f"{path} was not written by fedslide. Choose another --out.")
                continue
            again, fault = replaced.get(self.bag(id_of(path.stem))), spec.mismatch(self.origin)
            if fault and not again:
                problems.append(f"{path} has {fault}, and features are never mixed. Choose another --out.")
            elif again and not overwrite and (fault := fault or _other_resolution(attributes["source"], again)):
                problems.append(f"{path} has {fault}. Choose another --out, or give --overwrite to replace it.")
            elif again and not self.bag(again.slide_id).exists():  # Its id was once spelled as its file is.
                renamed[path] = self.bag(again.slide_id)
        refuse(problems[:1])
        for old, new in renamed.items():
            old.replace(new)

    def finished(self, source: Source) -> Outcome | None:
        """The outcome that still holds, if any. A failure holds only for runs that were under way at the time."""
        note = self._note(self.work_file(source.slide_id, "json"))
        if note and (note.origin != self.origin or note.source != source.stamp):
            note = None
        if note and (note.outcome.status == "empty" or (note.outcome.status == "failed" and note.time > self._opened)):
            return note.outcome
        with suppress(OSError):
            spec, attributes = _read_stamps(self.bag(source.slide_id))
            if spec and not spec.mismatch(self.origin) and attributes["source"] == source.stamp:
                outcome = Outcome.from_bytes(attributes["outcome"].encode()).replace(slide_id=source.slide_id)
                if not note or note.outcome != outcome:
                    self.record(source, outcome)
                return outcome
        return None

    def record(self, source: Source, outcome: Outcome) -> None:
        if outcome.status != "ok":
            self._retire(source.slide_id)
        note = Note(
            outcome=outcome,
            origin=self.origin,
            source=source.stamp,
            path=printable(str(source.path.resolve())),
            time=time.time(),
        )
        write_file(self.work_file(source.slide_id, "json"), note.to_bytes())

    def _retire(self, slide_id: str) -> None:
        """Move an older bag out of use. It is kept, because it may be all that is left of a damaged slide."""
        with suppress(FileNotFoundError):
            self.bag(slide_id).replace(self.path / f"{slide_id}.h5.stale")

    def outcomes(self) -> list[Outcome]:
        """Those of every run on this folder with these settings."""
        notes = (note for note in map(self._note, self._work.glob("*.json")) if note and note.origin == self.origin)
        current = (n.outcome for n in notes if n.outcome.status != "ok" or self.bag(n.outcome.slide_id).exists())
        return sorted(current, key=lambda outcome: outcome.slide_id)

    @staticmethod
    def _note(path: Path) -> Note | None:
        try:
            return Note.from_bytes(path.read_bytes())
        except (OSError, ValueError):
            return None


def _read_stamps(path: Path) -> tuple[FeatureSpec | None, dict[str, str]]:
    with open_hdf5(path) as file:
        attributes = dict(file.attrs)
    spec = attributes.get("feature_spec")
    return FeatureSpec.from_bytes(spec.encode()).replace(
        revision=attributes.get("revision")
    ) if spec else None, attributes


def _other_resolution(stamp: str, source: Source) -> str | None:
    """For the same files. A slide that has itself changed is simply extracted again."""
    (files, _, mpp), now = stamp.partition(" "), source.stamp.partition(" ")
    return f"--mpp {mpp} where {now[2]} is given" if files == now[0] and mpp != now[2] else None


def spec_of_bags(folder: Path) -> FeatureSpec | None:
    for path in folder.glob("*.h5"):
        with suppress(OSError):
            return _read_stamps(path)[0]
    return None
