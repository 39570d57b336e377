"""Reading each of a cohort's bags once, before any work, to refuse those that are bad or unlike the rest."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from fedslide.client.cohorts.bag_files import BagFile, read_bag
from fedslide.client.cohorts.slide import Slide
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.output.progress import tracked
from fedslide.common.runtime.errors import InputError, refuse


def check_bags(
    slides: Sequence[Slide], declared: str | None = None, seen: Callable[[BagFile], None] = lambda _: None
) -> FeatureSpec:
    """Gives the feature spec that the bags share. `seen` is shown each in turn."""
    problems = []
    by_spec: dict[FeatureSpec, list[Slide]] = defaultdict(list)
    for slide in tracked(slides, "Checking bags"):
        try:
            found = read_bag(Path(slide.path), declared)
        except InputError as error:
            problems.append(f"{slide.place}: {error}")
            continue
        seen(found)
        by_spec[found.spec].append(slide)
    if not by_spec:
        refuse(problems)
    # The odd ones out are the ones to name. Bags with and without patches or a maker may mix.
    specs = sorted(by_spec, key=lambda spec: -len(by_spec[spec]))
    usual = specs[0].replace(
        patches=next((spec.patches for spec in specs if spec.patches), 0),
        maker=next((spec.maker for spec in specs if spec.maker), None),
    )
    problems += [
        f"{slide.place}: {slide.path} has {fault}, as in the other bags. Extract all slides in the same way."
        for spec, group in by_spec.items()
        if (fault := spec.mismatch(usual))
        for slide in group
    ]
    refuse(problems)
    return usual
