"""Model files from the Hugging Face hub, which is contacted only for a model that is not yet cached."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from fedslide.common.output.progress import progress, say, tracked
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.files import cache_folder, file_digest, stamp, write_file

SMALL_FILES = ("*.json", "*.txt", "*.py")


def fetch(repository: str, files: Sequence[str]) -> Path:
    """The folder that holds `files` of a hub repository, and its small files. A local folder stands for itself."""
    if Path(repository).is_dir():
        return Path(repository)
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError

    try:
        cached = [try_to_load_from_cache(repository, name) for name in files]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        say(f"Downloading {repository}.")
        with progress("Downloading"):
            return Path(snapshot_download(repository, allow_patterns=[*files, *SMALL_FILES], ignore_patterns="*/*"))
    except GatedRepoError:
        raise InputError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then run "
            "`hf auth login` or set HF_TOKEN, and try again."
        ) from None
    except Exception as error:  # The hub client raises its own errors, its HTTP library's and OSError.
        raise InputError(
            f"Cannot download {repository} ({type(error).__name__}). Check the name, the network and any proxy. "
            f"If the model is gated, accept its terms at https://huggingface.co/{repository} and set HF_TOKEN. "
            f"Without internet access, run `hf download {repository}` on another machine, and copy its cache "
            "folder (HF_HOME) here."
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
