"""Model files from the Hugging Face hub, which is contacted only for files that are not yet cached."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError

from fedslide.common.errors import InputError


def fetch(repository: str, files: Sequence[str]) -> Path:
    """The folder that holds `files` of a hub repository. A local folder stands for itself."""
    if Path(repository).is_dir():
        return Path(repository)
    folder = None
    for name in files:
        # Later files come from the first one's commit, so that they all land in one folder.
        revision = folder.name if folder else None
        cached = try_to_load_from_cache(repository, name, revision=revision)
        folder = Path(cached if isinstance(cached, str) else _download(repository, name, revision)).parent
    assert folder is not None
    return folder


def _download(repository: str, name: str, revision: str | None) -> str:
    try:
        return hf_hub_download(repository, name, revision=revision)
    except GatedRepoError:
        raise InputError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then run "
            "`hf auth login` or set HF_TOKEN, and try again."
        ) from None
    except Exception as error:  # The hub client raises its own errors, its HTTP library's and OSError.
        raise InputError(
            f"Cannot download {name} of {repository} ({type(error).__name__}). Check the name, the network and any "
            f"proxy, and HF_TOKEN if the model is gated. Without internet access, run `hf download {repository}` on "
            "another machine and copy its Hugging Face cache folder (HF_HOME) here."
        ) from None
