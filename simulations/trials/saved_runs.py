"""Each (method, fold) in the output folder as soon as it ends, and the test of whether it still holds."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

from safetensors import SafetensorError

from fedslide import client, common, server, simulations
from fedslide.client.cohorts.seen import Seen
from fedslide.client.cohorts.slide import Slide
from fedslide.common.output.progress import progress
from fedslide.common.runtime.devices import usable_cores
from fedslide.common.storage.files import file_digest, make_folder, write_file
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.simulations.trials.trial import EVERYONE, Models, Trial, TrialOutcome


class SavedRun(TensorRecord):
    fingerprint: str
    outcome: TrialOutcome
    models: dict[str, str]
    """The digest of each model file that it wrote, by name."""


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def bag_digests(slides: Iterable[Slide]) -> dict[str, str]:
    """By path. Contents decide, so that a cohort may be copied or moved."""
    paths = [slide.path for slide in slides]
    with ThreadPoolExecutor(usable_cores()) as pool, progress("Hashing bags"):
        return dict(zip(paths, pool.map(file_digest, map(Path, paths)), strict=True))


def code_digest() -> str:
    """Of all the code that a result can depend on, since an editable install changes without a new version."""
    folders = [Path(module.__file__ or "").parent for module in (common, client, server, simulations)]
    return digest_of(
        [version("torch"), *(file_digest(file) for folder in folders for file in sorted(folder.rglob("*.py")))]
    )


class SavedRuns:
    def __init__(self, out: Path, bags: Mapping[str, str], features: Mapping[str, str], setting: object) -> None:
        """The digests are by path, of files and of their rows. `setting` is whatever else decides all the results."""
        self._runs, self._models = make_folder(out / "runs"), make_folder(out / "models")
        self._bags, self._features, self._setting = bags, features, setting

    def find(self, trial: Trial) -> TrialOutcome | None:
        try:
            run = SavedRun.from_bytes(self._path(trial).read_bytes())
            whole = all(file_digest(self._models / name) == digest for name, digest in run.models.items())
        except (OSError, SafetensorError, KeyError, ValueError):  # It is only run again.
            return None
        return run.outcome if whole and run.fingerprint == self._fingerprint(trial) else None

    def save(self, trial: Trial, outcome: TrialOutcome, models: Models) -> None:
        digests = {}
        for site, model in models.items():
            name = self._path(trial).stem + ("" if site == EVERYONE else f"-{quote(site, safe='')}") + ".safetensors"
            taught = (s for moment in trial.moments for s in moment.slides if site in (EVERYONE, s.site))
            Seen.of(taught, self._features).write_beside(self._models / name)
            write_file(self._models / name, model)
            digests[name] = hashlib.sha256(model).hexdigest()
        write_file(
            self._path(trial),
            SavedRun(fingerprint=self._fingerprint(trial), outcome=outcome, models=digests).to_bytes(),
        )

    def _path(self, trial: Trial) -> Path:
        return self._runs / f"{trial.variant.name}-fold{trial.fold}.safetensors"

    def _fingerprint(self, trial: Trial) -> str:
        def rows(slides: Iterable[Slide]) -> list[object]:
            return [
                (s.slide_id, s.patient, s.task, s.label, s.site, s.centre, s.validation, self._bags[s.path])
                for s in slides
            ]

        records = (trial.federation, trial.policy, trial.spec, *trial.tasks)
        return digest_of(
            [
                self._setting,
                trial.variant.source.hex(),
                trial.epsilon,
                [record.model_dump_json() for record in records],
                [(rows(moment.slides), moment.away) for moment in trial.moments],
                rows(trial.test),
            ]
        )
