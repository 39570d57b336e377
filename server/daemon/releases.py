"""What a consortium lead does with releases. All of this works whether or not the daemon runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedslide.common.runtime.errors import InputError, look_up
from fedslide.common.storage.files import make_folder, write_file
from fedslide.server.daemon.folder import revoke
from fedslide.server.history import lineage, undoing
from fedslide.server.history.decisions import open_coordinator
from fedslide.server.history.records import Hold, ReleaseNote, Vouched
from fedslide.server.history.tensors import Journalled


def export(folder: Path, out: Path, release: int | None = None) -> int:
    store = open_coordinator(folder)
    newest = store.last(ReleaseNote)
    if not newest:
        raise InputError("There is no release yet. `fedslide coordinator status` says what the first one waits for.")
    if release is not None and not 1 <= release <= newest:
        raise InputError(f"There is no release {release}. Choose one from 1 to {newest}.")
    gone = lineage.erased_in(store, store.require(ReleaseNote, release or newest))
    if gone and release is None:
        raise InputError(
            f"Release {newest} still holds {', '.join(map(str, gone))}, which was withdrawn. Let `fedslide coordinator "
            "run` make the next release, or name this one with --release."
        )
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give a file's name, such as {out / 'model.safetensors'}.")
    from fedslide.common.model import Model
    from fedslide.server.daemon.card import render_card

    make_folder(out.parent)
    model = store.require(Model, release or newest)
    model.replace(heads=tuple(head.to_share() for head in model.heads)).save(out)
    note = store.require(ReleaseNote, model.release)
    write_file(card_file(out), render_card(model, note, sorted(note.reached_by & lineage.withdrawn(store))))
    return model.release


def card_file(model: Path) -> Path:
    return model.with_name(f"{model.name.removesuffix('.safetensors')}.card.html")


class Withdrawal(NamedTuple):
    releases: list[int]
    """Those that still hold the site."""
    rebuilds: bool
    is_charged: bool
    """Rebuilding has to go through noised sums."""


def withdraw(folder: Path, site: str, rebuild: bool = False) -> Withdrawal:
    """Revoke a site and take it out of the model, or at least out of all that the model will learn."""
    revoke(folder, site, "rebuild" if rebuild else "withdraw")
    store = open_coordinator(folder)
    notes = [note for note in store.all(ReleaseNote) if any(name.site == site for name in note.reached_by)]
    rebuilds = any(lineage.erased_in(store, note) for note in notes)
    return Withdrawal([note.number for note in notes], rebuilds, any(note.privacy for note in notes))


def roll_back(folder: Path, release: int) -> int:
    return undoing.roll_back(open_coordinator(folder), release)


def retry(folder: Path, names: Sequence[str]) -> list[str]:
    """Lift the holds on these sites or batches, or on all. Gives those lifted."""
    store = open_coordinator(folder)
    with store.transaction():
        holds = store.all(Hold)
        if not holds:
            raise InputError("Nothing is held.")
        for name in names:
            look_up({key: None for hold in holds for key in (hold.site, hold.name)}, name, "held site or batch")
        is_noised = bool(store.keys(Journalled))
        lifted = [hold for hold in holds if not names or hold.site in names or hold.name in names]
        for hold in lifted:
            store.delete(Hold, hold.name)
            for batch in lineage.batches_of(store, hold.site) if hold.batch is None else [hold.name] * is_noised:
                store.put(Vouched(), str(batch))
    return [hold.name for hold in lifted]
