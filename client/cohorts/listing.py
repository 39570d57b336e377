"""Finding slides and bags among files and folders, and giving each its id."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path

from fedslide.common.output.progress import say
from fedslide.common.runtime.errors import InputError, refuse
from fedslide.common.storage.files import check_exists
from fedslide.common.tasks.task import visible

BAG_SUFFIXES = (".h5", ".hdf5", ".pt", ".npy")
SLIDE_SUFFIXES = (
    ".svs",
    ".tif",
    ".tiff",
    ".btf",
    ".tf2",
    ".tf8",
    ".qptiff",
    ".ndpi",
    ".vms",
    ".vmu",
    ".scn",
    ".mrxs",
    ".svslide",
    ".bif",
    ".czi",
    ".avs",
    ".dcm",
)
# Tables, notes and what fedslide itself writes. Nobody takes these for slides.
NO_IMAGES = (
    ".csv",
    ".tsv",
    ".xlsx",
    ".txt",
    ".md",
    ".log",
    ".json",
    ".geojson",
    ".html",
    ".toml",
    ".yaml",
    ".xml",
    ".stale",
)
OWN_FOLDERS = ("tissue", "heatmaps")
MOST_NAMED = 100
Paths = str | PathLike[str] | Iterable[str | PathLike[str]]


def is_bag(path: str | Path) -> bool:
    return str(path).lower().endswith(BAG_SUFFIXES)


def printable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def id_of(stem: str) -> str:
    """A slide's id, from its file's name without the extension. A Mac writes accents in a form of its own."""
    name = visible(printable(stem))
    return name[:-4] if name[1:].lower().endswith(".ome") else name


def not_read(file: Path) -> str:
    return (
        f"{printable(str(file))} was not read: it is no bag, and no slide that OpenSlide opens. "
        "If it is a slide, export it as a tiled TIFF or as DICOM."
    )


def files_by_id(paths: Paths, suffixes: tuple[str, ...], unread: list[Path] | None = None) -> dict[str, list[Path]]:
    """Files by their name without its last extension. A file that is named is taken whatever its extension.

    The folders' other files are added to `unread`.
    """
    found: dict[str, list[Path]] = defaultdict(list)
    for path in [Path(paths)] if isinstance(paths, str | PathLike) else map(Path, paths):
        check_exists(path)
        for name, file in (
            _walk(path, suffixes, [] if unread is None else unread) if path.is_dir() else [(path.stem, path)]
        ):
            name = id_of(name)
            # Two ways to one file are one slide, not a collision.
            if all(file.resolve() != other.resolve() for other in found[name]):
                found[name].append(file)
    for files in found.values():
        # CLAM writes each bag twice.
        if [file.parent.name for file in files] == ["h5_files", "pt_files"]:
            files.pop()
    return dict(found)


def one_file_each(
    paths: Paths, suffixes: tuple[str, ...], wanted: str, unread: list[Path] | None = None
) -> dict[str, Path]:
    unread = [] if unread is None else unread
    files = files_by_id(paths, suffixes, unread)
    for file in unread[:MOST_NAMED]:
        say(not_read(file))
    for suffix, count in Counter(file.suffix.lower() for file in unread[MOST_NAMED:]).items():
        say(f"{count} more {suffix} files were not read.")
    if not files:
        raise InputError(
            f"No {wanted} were found there. Give files, or folders of files, that end in {', '.join(suffixes)}."
        )
    refuse(
        [
            f"{found[0]} and {found[1]} have the same slide id. Rename one, or give only one's folder."
            for found in files.values()
            if found[1:]
        ]
    )
    return {name: found[0] for name, found in files.items()}


def parts_of(slide: Path) -> list[Path]:
    """All the files that a slide's pixels may come from."""
    if slide.suffix.lower() == ".mrxs":
        return [slide, *slide.with_suffix("").glob("*")]
    if _is_dicom(slide):
        return next(
            (files for files in _series(sorted(filter(_is_dicom, slide.parent.iterdir()))) if slide in files), [slide]
        )
    return [slide]


def _walk(root: Path, suffixes: tuple[str, ...], unread: list[Path]) -> Iterator[tuple[str, Path]]:
    seen = set()
    for parent, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link back to a folder above.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        folders[:] = [
            name for name in folders if not any(f.stem == name and f.suffix.lower() == ".mrxs" for f in files)
        ]
        dicom = [file for file in files if _is_dicom(file)] if ".dcm" in suffixes else []
        others = [file for file in files if file.suffix.lower() in suffixes and file.suffix.lower() != ".dcm"]
        rest = sorted(set(files) - {*others, *dicom})
        opened = [file for file in rest if ".svs" in suffixes and _openslide_knows(file)]
        others += opened
        if not set(OWN_FOLDERS).intersection(Path(parent).relative_to(root).parts):
            unread += [file for file in rest if file not in opened and not _is_accounted_for(file, others)]
        if Path(parent).name == "patches" and Path(parent) != root:
            others = [file for file in others if not _holds_only_coordinates(file)]
        yield from ((file.stem, file) for file in others)
        # A DICOM slide is a series of files. One that has a folder to itself takes the folder's name.
        series, folder = _series(dicom), Path(os.path.normpath(Path(parent).absolute())).name
        alone = len(series) == 1 and not others and folder != "slides"
        yield from ((folder if alone else parts[0].stem, parts[0]) for parts in series)


def _openslide_knows(file: Path) -> bool:
    import openslide

    return not file.name.lower().endswith(NO_IMAGES + BAG_SUFFIXES) and bool(openslide.OpenSlide.detect_format(file))


def _is_accounted_for(file: Path, slides: Iterable[Path]) -> bool:
    """It is no image, or it is part of a Hamamatsu slide."""
    is_part = any(s.suffix.lower() in (".vms", ".vmu") and file.name.startswith(s.stem) for s in slides)
    return is_part or file.name == "DICOMDIR" or file.name.lower().endswith(NO_IMAGES + BAG_SUFFIXES)


def _holds_only_coordinates(file: Path) -> bool:
    """CLAM and TRIDENT leave such a file for each slide, near its bag."""
    from fedslide.common.storage.hdf5 import open_hdf5

    with suppress(OSError), open_hdf5(file) as opened:
        return list(opened) == ["coords"]
    return False


def _is_dicom(file: Path) -> bool:
    if file.suffix.lower() == ".dcm":
        return True
    # Archives often export files without an extension, or named by their UID.
    if not (file.suffix[1:] or "0").isdecimal() or file.name == "DICOMDIR":
        return False
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"
    return False


def _series(files: list[Path]) -> list[list[Path]]:
    if len(files) < 2:
        return [[file] for file in files]
    import pydicom

    by_series = defaultdict(list)
    for file in files:
        try:
            series = pydicom.dcmread(
                file, specific_tags=["SeriesInstanceUID"], stop_before_pixels=True
            ).SeriesInstanceUID
        except Exception:  # A damaged file stands alone, and is reported when it is opened.
            series = file
        by_series[series].append(file)
    return list(by_series.values())
