"""Model files from the Hugging Face hub, which is contacted only for a model that is not yet cached."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedslide.common.output.progress import progress, say, tracked
from fedslide.common.runtime.errors import InputError
from fedslide.common.runtime.proxies import proxy_settled
from fedslide.common.storage.files import cache_folder, file_digest, stamp, write_file

SMALL_FILES = ("*.json", "*.txt", "*.py", "*.model")


def revision_of(folder: Path) -> str | None:
    """The hub's cache names a snapshot by its commit."""
    return folder.name if re.fullmatch("[0-9a-f]{40}", folder.name) else None


def fetch(
    repository: str, files: Sequence[str], revision: str | None = None, has_code: bool = False, again: bool = False
) -> Path:
    """The folder that holds `files` of a hub repository, and its small files. A local folder stands for itself.

    `again` fetches whatever the cache lacks, even if it has all of `files`.
    """
    if Path(repository).is_dir():
        return Path(repository)
    from huggingface_hub import constants, list_repo_commits, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError

    def cached(wanted: str | None) -> Path | None:
        found = [try_to_load_from_cache(repository, name, revision=wanted) for name in files]
        return Path(str(found[0])).parent if not again and all(isinstance(path, str) for path in found) else None

    try:
        if folder := cached(revision):
            return folder
        say(f"Downloading {repository}.")
        with progress("Downloading"), proxy_settled(constants.ENDPOINT):
            # The hub also serves strangers' pull requests by their commits, and a coordinator could name one.
            if has_code and revision and revision not in (each.commit_id for each in list_repo_commits(repository)):
                raise InputError(f"{revision} is not a version that the makers of {repository} published. Ask why.")
            patterns = [*files, *SMALL_FILES]
            return Path(
                snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
            )
    except InputError:
        raise
    except GatedRepoError:
        raise InputError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then run "
            "`hf auth login` or set HF_TOKEN, and try again."
        ) from None
    except Exception as error:  # The hub client raises its own errors, its HTTP library's and OSError.
        with suppress(ValueError):
            if folder := cached(None):  # The weights' hash will show whether that version serves as well.
                return folder
        raise InputError(
            f"Cannot download {repository} ({type(error).__name__}). Check the name, the network and any proxy. "
            f"If the model is gated, accept its terms at https://huggingface.co/{repository} and set HF_TOKEN. "
            f"Without internet access, run `hf download {repository} --revision {revision or 'main'}` on another "
            "machine, and copy its cache folder (HF_HOME) here."
        ) from None


def content_hash(files: Sequence[Path]) -> str:
    """A short hash of the files' contents. It is remembered, because weights run to gigabytes."""
    remembered = (
        cache_folder("hashes") / hashlib.sha256(repr([(f.resolve(), stamp([f])) for f in files]).encode()).hexdigest()
    )
    if not remembered.exists():
        combined = hashlib.sha256()
        for path in tracked(files, "Hashing the weights"):
            combined.update(bytes.fromhex(file_digest(path)))
        write_file(remembered, combined.hexdigest()[:16])
    return remembered.read_text()
