"""Finding slides and bags among files and folders, and giving each its id."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path

from fedslide.common.runtime.errors import InputError, refuse
from fedslide.common.storage.files import check_exists

BAG_SUFFIXES = (".h5", ".hdf5", ".pt", ".npy")
SLIDE_SUFFIXES = (
    ".svs",
    ".tif",
    ".tiff",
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
Paths = str | PathLike[str] | Iterable[str | PathLike[str]]


def is_bag(path: str | Path) -> bool:
    return str(path).lower().endswith(BAG_SUFFIXES)


def printable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def files_by_id(paths: Paths, suffixes: tuple[str, ...]) -> dict[str, list[Path]]:
    """Files by their name without its last extension. A file that is named is taken whatever its extension."""
    found: dict[str, list[Path]] = defaultdict(list)
    for path in [Path(paths)] if isinstance(paths, str | PathLike) else map(Path, paths):
        check_exists(path)
        for name, file in _walk(path, suffixes) if path.is_dir() else [(path.stem, path)]:
            name = printable(name)
            # Two ways to one file are one slide, not a collision.
            if all(file.resolve() != other.resolve() for other in found[name]):
                found[name].append(file)
    for files in found.values():
        # CLAM writes each bag twice.
        if [file.parent.name for file in files] == ["h5_files", "pt_files"]:
            files.pop()
    return dict(found)


def one_file_each(paths: Paths, suffixes: tuple[str, ...], wanted: str) -> dict[str, Path]:
    files = files_by_id(paths, suffixes)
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


def _walk(root: Path, suffixes: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    seen = set()
    for parent, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link back to a folder above.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        dicom = [file for file in files if _is_dicom(file)] if ".dcm" in suffixes else []
        others = [file for file in files if file.suffix.lower() in suffixes and file.suffix.lower() != ".dcm"]
        if Path(parent).name == "patches" and Path(parent) != root:
            others = [file for file in others if not _holds_only_coordinates(file)]
        yield from ((file.stem, file) for file in others)
        # A DICOM slide is a series of files. One that has a folder to itself takes the folder's name.
        series, folder = _series(dicom), Path(os.path.normpath(Path(parent).absolute())).name
        alone = len(series) == 1 and not others and folder != "slides"
        yield from ((folder if alone else parts[0].stem, parts[0]) for parts in series)


def _holds_only_coordinates(file: Path) -> bool:
    """CLAM and TRIDENT leave such a file for each slide, near its bag."""
    import h5py

    with suppress(OSError), h5py.File(file, "r", locking=False) as opened:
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
