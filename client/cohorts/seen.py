"""The patients that a model has learned from. The record lies beside the model, since a model may be passed on."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from fedslide.client.cohorts.slide import Slide, patient_key
from fedslide.common.daemon.state_folder import PRIVATE
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.files import write_file
from fedslide.common.storage.records import Record


def _hashed(patient: str) -> str:
    return hashlib.sha256(patient_key(patient).encode(errors="replace")).hexdigest()[:24]


def record_of(model: Path) -> Path:
    return model.with_name(f"{model.name.removesuffix('.safetensors')}.patients.json")


class Seen(Record):
    """Hashes. An id can be guessed from its hash, so the file is as private as the table."""

    patients: frozenset[str] = frozenset()
    bags: frozenset[str] = frozenset()

    @classmethod
    def of(cls, slides: Iterable[Slide], digests: Mapping[str, str]) -> Self:
        """`digests` are the bags', by path."""
        slides = list(slides)
        return cls.of_patients(s.patient for s in slides).replace(bags=frozenset(digests[s.path] for s in slides))

    @classmethod
    def of_patients(cls, patients: Iterable[str]) -> Self:
        return cls(patients=frozenset(map(_hashed, patients)))

    @classmethod
    def beside(cls, model: Path) -> Self:
        try:
            return cls.from_bytes(record_of(model).read_bytes()) if record_of(model).exists() else cls()
        except ValueError:
            raise InputError(f"{record_of(model)} is damaged. Make the model again, or delete that file.") from None

    def write_beside(self, model: Path) -> None:
        write_file(record_of(model), self.to_bytes(), PRIVATE)

    def joined(self, other: "Seen") -> "Seen":
        return Seen(patients=self.patients | other.patients, bags=self.bags | other.bags)

    def has(self, patient: str) -> bool:
        return _hashed(patient) in self.patients
