"""A coordinator's folder, its sites and its tasks. All of this works whether or not the daemon runs."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from fedslide.common.daemon.identity import canonical, fingerprint
from fedslide.common.daemon.state_folder import PRIVATE, new_folder, open_store, state_file
from fedslide.common.encoders.feature_spec import Origin
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.encoders.table import DEFAULT_ENCODER, LOCAL, text_side
from fedslide.common.exchange.joining import Invitation, JoinRequest, split_address
from fedslide.common.runtime import limits
from fedslide.common.runtime.errors import InputError, look_up, refuse
from fedslide.common.storage.files import write_file, written_aside
from fedslide.common.storage.store import Store
from fedslide.common.tasks.task import ClassName, Task, load_task, plain
from fedslide.server.daemon.certificates import make_certificates, read_certificates
from fedslide.server.history.decisions import Copied, Decision, decide, doubts, open_coordinator, open_counter
from fedslide.server.history.lineage import batches_of
from fedslide.server.history.records import Federation, Member, Timing

SIDE = "coordinator"
CERTIFICATE, KEY, INVITATION = "certificate.pem", "key.pem", "invitation.toml"


def choose_origin(
    encoder: str | None, features_from: str | None, tiling: str | None, macenko: bool, input_size: int | None
) -> Origin:
    if features_from is None:
        recipe = Recipe.choose(encoder or DEFAULT_ENCODER, tiling, macenko, input_size)
        # The coordinator needs no image encoder's weights. The first batch fixes their hash.
        return recipe.origin if recipe.encoder.name == LOCAL else recipe.plan
    if encoder or macenko or input_size or tiling not in (None, "regions"):
        raise InputError("--features-from is for bags that another tool made. Give either it or the encoder's options.")
    return Origin.declared(features_from)


def create(
    folder: Path,
    address: str,
    origin: Origin,
    *,
    method: str = "fedslide",
    changes: Mapping[str, object] = {},
    seed: int = 0,
    timing: Mapping[str, object] = {},
    own_certificates: tuple[Path, Path, Path] | None = None,
) -> Invitation:
    """`own_certificates` are the files of the authority, the certificate and its key."""
    from fedslide.common.methods.table import METHODS

    draft = Invitation.from_user({"address": address, "seed": seed, "authority": "", "features": origin}, "--address")
    host = split_address(address).host
    certificates = read_certificates(host, *own_certificates) if own_certificates else make_certificates(host)
    invitation = draft.replace(authority=certificates.authority.decode())
    federation = Federation(
        method=method,
        settings=look_up(METHODS, method, "method").defaults.changed(changes, "--set"),
        seed=seed,
        text_encoder=text_side(origin.encoder if origin.tiling else None, trusted=True),
        origin=origin,
    )
    with new_folder(folder):
        write_file(folder / CERTIFICATE, certificates.certificate, PRIVATE)
        write_file(folder / KEY, certificates.key, PRIVATE)
        write_file(folder / INVITATION, invitation.to_toml(), PRIVATE)
        store = Store(state_file(folder, SIDE))
        with store.transaction():
            for record in (federation, invitation, Timing.from_user(timing, "The waiting times")):
                store.put(record)
    return invitation


def admit(folder: Path, request_file: Path) -> Member:
    store, request = open_coordinator(folder), JoinRequest.from_toml(request_file)
    if request.federation != fingerprint(store.require(Invitation).authority):
        raise InputError(
            f"{request_file} answers another coordinator's invitation. Send the site {folder / INVITATION}."
        )
    try:
        member = Member(name=request.name, public_key=canonical(request.public_key))
    except ValueError as error:
        raise InputError(f"{request_file}: public_key: {error}. Ask the site for the file again.") from None
    with store.transaction():
        for other in store.all(Member):
            same_name, same_key = plain(other.name) == plain(member.name), other.public_key == member.public_key
            if same_key and other.name != member.name:
                raise InputError(f"The key in {request_file} is already {other.name}'s. Each site needs its own.")
            # A new folder numbers its batches from 1 again, which would be taken for the old site's.
            if same_name and not same_key and (not other.revoked or batches_of(store, other.name)):
                raise InputError(
                    f"The name {other.name} is taken by a site with another key. Ask for a request under a new name."
                )
            if same_name:
                store.delete(Member, other.name)
        store.put(member, member.name)
        if any(plain(decision.site) == plain(member.name) for decision in store.all(Decision)):
            decide(store, Decision(site=member.name, kind="admit again", key=member.public_key))
    return member


def revoke(folder: Path, site: str, kind: Literal["revoke", "withdraw", "rebuild"] = "revoke") -> None:
    store = open_coordinator(folder)
    if not (members := {member.name: member for member in store.all(Member)}):
        raise InputError(f"There is no site {site!r}: none has been admitted.")
    decide(store, Decision(site=look_up(members, site, "site").name, kind=kind))


def back_up(folder: Path, out: Path) -> None:
    store = open_coordinator(folder)
    if not doubts(store):
        open_counter(store)
    with new_folder(out):
        for name in (CERTIFICATE, KEY, INVITATION):
            write_file(out / name, (folder / name).read_bytes(), PRIVATE)
        with written_aside(state_file(out, SIDE)) as aside:
            store.copy_to(aside)
            Store(aside).put(Copied(when=time.strftime("%Y-%m-%d %H:%M")))


def add_task(folder: Path, name_or_file: str) -> Task:
    """Add a task, or give one more classes, spellings or prompts."""
    store, task = open_store(folder, SIDE), load_task(name_or_file)
    for other in store.all(Task):
        if other.name == task.name:
            missing = [label for label in other.classes if label not in task.classes]
            refuse(
                [
                    f"{name_or_file} lacks {task.name}'s class {label}. A task can gain classes, not lose them."
                    for label in missing
                ]
            )
        elif shared := [name for name in (task.name, *task.spellings) if other.is_called(name)]:
            raise InputError(f"{name_or_file}: {shared[0]!r} already names the task {other.name}. Choose another name.")
    if (
        sum(len(other.classes) for other in store.all(Task) if other.name != task.name) + len(task.classes)
        > limits.CLASSES
    ):
        raise InputError(f"{name_or_file} would take the federation over its limit of {limits.CLASSES:,} classes.")
    from fedslide.common.methods.supplies import TEXT_PROTOTYPES
    from fedslide.common.methods.table import METHODS
    from fedslide.server.stages.prototypes import prototype_buffer

    federation = store.require(Federation)
    # Made now, so that the daemon never needs the text encoder.
    if TEXT_PROTOTYPES in METHODS[federation.method].supplies:
        classes = [ClassName(task.name, label) for label in task.classes]
        prototype_buffer(store, federation.text_encoder, {task.name: task}, classes)
    store.put(task, task.name)
    return task
