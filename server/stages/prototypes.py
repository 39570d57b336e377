"""ADaFGrad's text prototype buffer (eq. 1)."""

import hashlib
import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedslide.common.encoders.hub import revision_of
from fedslide.common.encoders.text import encode_sentences, folder_of
from fedslide.common.storage.files import cache_folder, stamp, write_file
from fedslide.common.storage.store import Store
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.tasks.task import ClassName, Task, plain

TEMPLATES = (
    "{}.",
    "a tissue section with {}.",
    "{} under the microscope.",
    "a scanned slide on which {} can be seen.",
    "haematoxylin and eosin staining of {}.",
    "{} in a surgical specimen.",
    "a biopsy that contains {}.",
    "the histology of {}.",
    "a low-power view of {}.",
    "a high-power field of {}.",
    "this region of the slide is {}.",
    "the pathologist reported {}.",
    "microscopy reveals {}.",
    "the findings are those of {}.",
    "a paraffin section through {}.",
    "{}, as seen in routine histology.",
    "the morphology is typical of {}.",
    "a digitised glass slide of {}.",
    "cells and stroma that make up {}.",
    "an area of {} in a resection.",
    "the sampled tissue consists of {}.",
    "one tile of a whole-slide scan, with {}.",
)


class Prototype(TensorRecord):
    vector: Tensor
    revision: str | None = None
    """The text encoder's, on the hub."""


def class_phrasings(classes: Sequence[tuple[Task, str]]) -> list[tuple[str, ...]]:
    """The phrasings of each class, and then each of their tasks' negatives once."""
    negatives = {plain(text): text for task, _ in classes for text in task.negatives}
    return [*(task.prompts(label) for task, label in classes), *((text,) for text in negatives.values())]


def prototype_buffer(store: Store, encoder: str, tasks: Mapping[str, Task], classes: Sequence[ClassName]) -> Tensor:
    """`[classes + negatives, T]`. A prototype is made once, and then stays in the coordinator's store."""
    vectors = []
    for phrases in class_phrasings([(tasks[name.task], name.label) for name in classes]):
        key = json.dumps(phrases)
        if not store.has(Prototype, key):
            # Prototypes that are made years apart must come from one version of the encoder.
            revision = next((made.revision for made in store.all(Prototype) if made.revision), None)
            store.put(make_prototype(encoder, phrases, revision), key)
        vectors.append(store.require(Prototype, key).vector)
    return torch.stack(vectors)


def make_prototype(encoder: str, phrases: Sequence[str], revision: str | None = None) -> Prototype:
    """Normalise each sentence, average, normalise. Results are cached, so that a rerun loads no encoder."""
    sentences = [template.replace("{}", phrase) for phrase in phrases for template in TEMPLATES]
    # A local folder's weights can change under the same name.
    folder = folder_of(encoder, revision)
    version = revision_of(folder) or stamp(folder.glob("*"))
    cached = cache_folder("prototypes") / hashlib.sha256(json.dumps([encoder, version, sentences]).encode()).hexdigest()
    if not cached.exists():
        vector = normalize(normalize(encode_sentences(encoder, sentences, revision)).mean(0), dim=0)
        write_file(cached, Prototype(vector=vector, revision=revision_of(folder)).to_bytes())
    return Prototype.from_bytes(cached.read_bytes())
