"""What methods need of the text encoder, checked before any training."""

from collections.abc import Sequence

from fedslide.common.encoders.table import ENCODERS
from fedslide.common.heads.network import NearestPrototypeHead
from fedslide.common.methods.supplies import TEXT_PROTOTYPES
from fedslide.common.output.progress import say
from fedslide.common.runtime.errors import InputError
from fedslide.server.stages.prototypes import class_phrasings, make_prototype
from fedslide.simulations.studies.study import Study
from fedslide.simulations.studies.variants import Variant


def prepare_text(variants: Sequence[Variant], study: Study, declared_aligned: bool) -> dict[str, str]:
    """Fill the prototype cache, so that the encoder is loaded once. Gives why a group's members must be left out."""
    with_text = {variant: method for variant in variants if TEXT_PROTOTYPES in (method := variant.method()).supplies}
    zero_shot = [variant for variant, method in with_text.items() if NearestPrototypeHead in method.heads]
    reason = None if declared_aligned else _why_not_aligned(study)
    if len(with_text) > (len(zero_shot) if reason else 0):
        phrasings = class_phrasings([(task, label) for task in study.tasks for label in task.classes])
        widths = {len(make_prototype(study.text_encoder, phrases).vector) for phrases in phrasings}
        if not reason and widths != {study.spec.width}:
            reason = f"they are {study.spec.width} wide, and the vectors of {study.text_encoder} are {min(widths)}"
    if not reason:
        return {}
    refusal = f"It needs features that are aligned with text, and these are not: {reason}."
    for variant in zero_shot:
        if not variant.from_group:
            raise InputError(
                f"{variant.name} cannot run. {refusal} Extract slides with --encoder plip or, for features that are "
                "aligned, set text_encoder and aligned_with_text = true in a scenario file."
            )
        say(f"{variant.name} is left out. {refusal}")
    return {variant.name: refusal for variant in zero_shot}


def _why_not_aligned(study: Study) -> str | None:
    name = study.spec.encoder
    encoder = ENCODERS.get(name or "")
    if encoder and encoder.family == "titan":
        return "TITAN's patch features are CONCH v1.5's, and only its projected slide embeddings match its text"
    if not study.spec.weights_hash:
        return "another tool made them, and nothing says that they are in a text encoder's space"
    if not encoder or not encoder.has_text_side:
        return f"the encoder {name} has no text side"
    return None if study.text_encoder == name else f"{name} made them, and the text encoder is {study.text_encoder}"
