"""`adapt`: a hospital fits a released model to its own slides, on its own machine."""

from os import PathLike
from pathlib import Path

from fedslide.client.answers.models import check_features, open_model, seen_by
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.checking import check_bags
from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.cohorts.labels import resolve_labels
from fedslide.client.cohorts.listing import is_bag
from fedslide.client.cohorts.seen import Seen
from fedslide.client.extraction.extract import with_bags
from fedslide.client.home.adaptation import calibrated_at_home
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.model import Model
from fedslide.common.networks.pace import is_small
from fedslide.common.output.progress import progress
from fedslide.common.runtime.devices import choose_devices, suited_to
from fedslide.common.runtime.errors import InputError, refuse
from fedslide.common.storage.files import check_writable, make_folder


def adapt(
    model: str | PathLike[str],
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    features_from: str | None = None,
    encoder: str | None = None,
    device: str = "auto",
) -> Model:
    """Write to `out` a copy of the model that is fitted to the cohort `data`. A few slides a class will do.

    Classes without slides keep working. The copy holds these patients' data, and is marked local.
    """
    release, allowed_encoder = open_model(Path(model))
    out, chosen_device = Path(out), choose_devices(device)[0]
    if release.local:
        raise InputError(f"{model} is adapted already. Adapt the release that it came from, with all your slides.")
    if out.is_dir() or out.resolve() == Path(model).resolve():
        raise InputError(f"--out {out} must be a new file's name, and not the release itself.")
    check_writable(out.parent)
    cohort = Cohort(Path(data))
    slides = resolve_labels(cohort.slides(tasks=release.tasks, one_slide_each=True), release.tasks)
    slides = cohort.with_files(slides, from_pixels=encoder is not None)
    if not is_bag(slides[0].path):
        slides, left_out = with_bags(slides, Recipe.matching(release.spec, encoder or allowed_encoder), device)
        refuse([f"{outcome.reason} Mend it, or remove its row." for outcome in left_out])
    digests: dict[str, str] = {}
    check_features(cohort.folder, check_bags(slides, features_from, digests=digests), release)
    if not release.network or is_small(release.network.architecture):
        chosen_device = choose_devices(suited_to(device, (slide.path for slide in slides)))[0]
    seen = seen_by(Path(model))
    with progress("Adapting"):
        result = calibrated_at_home(release, slides, seen.has, Cache().bag, chosen_device)
    make_folder(out.parent)
    result.save(out)
    seen.joined(Seen.of(slides, digests)).write_beside(out)
    return result
