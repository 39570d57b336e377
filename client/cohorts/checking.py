"""Reading each of a cohort's bags once, before any work, to refuse those that are bad or unlike the rest."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fedslide.client.cohorts.bag_files import BagFile, read_bag
from fedslide.client.cohorts.slide import Slide
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.output.progress import tracked
from fedslide.common.runtime.errors import InputError, refuse

# So many bags of one row each are no small pieces of tissue.
FEWEST_TO_TELL = 10
# Where tiny pieces of tissue give bags of one row, others give two or three.
SHORTEST_BESIDE_EMBEDDINGS = 6


def check_bags(
    slides: Sequence[Slide],
    declared: str | None = None,
    seen: Callable[[BagFile], None] = lambda _: None,
    digests: dict[str, str] | None = None,
) -> FeatureSpec:
    """Gives the feature spec that the bags share. `seen` is shown each in turn, and `digests` is filled by path."""
    problems, digests, lengths, bare = [], {} if digests is None else digests, set(), []
    by_spec: dict[FeatureSpec, list[Slide]] = defaultdict(list)
    for slide in tracked(slides, "Checking bags"):
        try:
            found = read_bag(Path(slide.path), declared)
        except InputError as error:
            problems.append(f"{slide.place}: {error}")
            continue
        seen(found)
        by_spec[found.spec].append(slide)
        digests[slide.path] = found.digest
        lengths.add(len(found.bag))
        bare += [slide] * (len(found.bag) == 1 and found.spec.rows is None and found.spec.encoder is None)
    if not by_spec:
        refuse(problems)
    # The odd ones out are the ones to name.
    usual, *others = sorted(by_spec, key=lambda spec: -len(by_spec[spec]))
    for spec in others:
        if fault := spec.mismatch(usual):
            remedy = "as in the other bags. Extract all slides in the same way."
            problems += [f"{slide.place}: {slide.path} has {fault}, {remedy}" for slide in by_spec[spec]]
        else:
            usual = usual.completed_by(spec)
    if bare[1:] and min(lengths - {1}, default=0) >= SHORTEST_BESIDE_EMBEDDINGS:
        remedy = (
            "unlike the other bags, so it seems to be a whole slide's embedding. Extract all slides in the same way."
        )
        problems += [f"{slide.place}: {slide.path} has one row, {remedy}" for slide in bare]
    refuse(problems + copies(slides, digests))
    is_embeddings = usual.rows is None and lengths == {1} and len(slides) >= FEWEST_TO_TELL
    return usual.replace(rows="for whole slides") if is_embeddings else usual


def copies(slides: Sequence[Slide], digests: Mapping[str, str]) -> list[str]:
    """One bag under two patients would be trained on as one, and scored as the other."""
    first: dict[str, Slide] = {}
    pairs = ((first.setdefault(digests[slide.path], slide), slide) for slide in slides if slide.path in digests)
    return [
        f"{copy.place}: slide {copy.slide_id!r} has the same features as {original.slide_id!r}, of another patient. "
        "Remove one of the two rows, or extract the right slide."
        for original, copy in pairs
        if original.patient != copy.patient
    ]
