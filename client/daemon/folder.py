"""A site's folder: making it, and finding things in it."""

import os
import shutil
import ssl
from collections.abc import Mapping
from pathlib import Path

from fedslide.client.batches.records import Profile
from fedslide.client.batches.registry import BatchRegistry
from fedslide.common.daemon.counter import find_counter
from fedslide.common.daemon.identity import fingerprint, new_key, public_key_of
from fedslide.common.daemon.state_folder import PRIVATE, new_folder, open_store, state_file
from fedslide.common.encoders.feature_spec import Origin
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.encoders.table import LOCAL, find_encoder
from fedslide.common.exchange.joining import Invitation, JoinRequest
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.files import write_file, written_aside
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store

SIDE = "site"
KEY, AUTHORITY, REQUEST, BAGS = "key", "authority.pem", "request.toml", "bags"


class Consent(Record):
    """The encoder that the operator has named. A coordinator's word is never enough for a folder or remote code."""

    encoder: str | None


class SiteFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.store = path.absolute(), open_store(path, SIDE)
        self._share_policy()
        self.registry = BatchRegistry(self.store)
        self.invitation = self.store.require(Invitation)

    @property
    def encoder(self) -> str | None:
        return self.store.require(Consent).encoder

    @property
    def key(self) -> bytes:
        return (self.path / KEY).read_bytes()

    def change_policy(self, changes: Mapping[str, object]) -> Profile:
        """The budget and the pins hold from the next sum on, and the rest for the batches formed from now on."""
        with self.store.transaction():
            last = self.store.require(Profile)
            profile = Profile.from_user({**dict(last), **changes, "revision": last.revision + 1}, "The policy")
            self.store.put(profile)
        self._share_policy()
        return profile

    def _share_policy(self) -> None:
        """With the counter, once the daemon has made it. An old copy of the folder must bring no old budget back."""
        if os.access(path := find_counter(self.store, public_key_of(self.key)), os.R_OK | os.W_OK):
            ours, theirs = self.store.require(Profile), (counter := Store(path)).get(Profile)
            if theirs and theirs.revision > ours.revision:
                self.store.put(theirs)
            elif theirs != ours:
                counter.put(ours)

    @property
    def expected(self) -> Origin:
        """What this site's features must match."""
        return self.registry.catalogue().spec or self.invitation.features

    def recipe(self) -> Recipe:
        return Recipe.matching(self.expected, self.encoder)


def create(
    folder: Path, invitation_file: Path, name: str, policy: Mapping[str, object] = {}, encoder: str | None = None
) -> JoinRequest:
    invitation = Invitation.from_toml(invitation_file)
    try:
        ssl.create_default_context(cadata=invitation.authority or "none")
    except (ssl.SSLError, ValueError, TypeError):
        raise InputError(f"{invitation_file}: authority is not a whole certificate. Ask for the file again.") from None
    key = new_key()
    values = {"name": name, "federation": fingerprint(invitation.authority), "public_key": public_key_of(key)}
    request = JoinRequest.from_user(values, "--name")
    profile = Profile.from_user({"name": request.name, "seed": invitation.seed, **policy}, "The policy")
    if encoder is not None:
        found = find_encoder(encoder)
        if found.name != invitation.features.encoder:
            raise InputError(f"This federation's features come from {invitation.features.encoder}, not {found.name}.")
        encoder = found.repository if found.name == LOCAL else found.name
    with new_folder(folder):
        for file, content in ((KEY, key), (AUTHORITY, invitation.authority), (REQUEST, request.to_toml())):
            write_file(folder / file, content, PRIVATE)
        store = Store(state_file(folder, SIDE))
        with store.transaction():
            for record in (profile, invitation, Consent(encoder=encoder)):
                store.put(record)
    return request


def back_up(site: SiteFolder, out: Path) -> None:
    """The store goes first. Bags are only ever added, so all that it names are then copied."""
    if out.resolve().is_relative_to(site.path.resolve()):
        raise InputError(f"{out} is inside the site's folder. Choose another.")
    with new_folder(out):
        with written_aside(state_file(out, SIDE)) as aside:
            site.store.copy_to(aside)
        for name in (KEY, AUTHORITY, REQUEST):
            write_file(out / name, (site.path / name).read_bytes(), PRIVATE)
        if (site.path / BAGS).is_dir():
            shutil.copytree(site.path / BAGS, out / BAGS, ignore=shutil.ignore_patterns("*.partial"))
