"""How slides become bags: the choices that make up a feature spec."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from fedslide.common.encoders.feature_spec import FeatureSpec, Origin
from fedslide.common.encoders.hub import content_hash, fetch, revision_of
from fedslide.common.encoders.table import ENCODERS, LOCAL, Encoder, find_encoder
from fedslide.common.encoders.tilings import TILINGS, Tiling
from fedslide.common.runtime.errors import InputError, look_up

RESIZABLE = ("resnet50", "dinov2-small")


@dataclass(frozen=True)
class Recipe:
    encoder: Encoder
    tiling_name: str
    macenko: bool
    input_size: int
    wanted_revision: str | None = None
    """That of the features which these must match."""

    @classmethod
    def choose(
        cls, encoder: str, tiling: str | None = None, macenko: bool = False, input_size: int | None = None
    ) -> Self:
        found = find_encoder(encoder)
        look_up(TILINGS, tiling := tiling or found.tiling, "tiling")
        if input_size not in (None, found.input_size) and not (
            found.name in RESIZABLE and 28 <= (input_size or 0) <= 1024
        ):
            raise InputError(f"--input-size takes 28 to 1024 pixels, and only with {' or '.join(RESIZABLE)}.")
        return cls(found, tiling, macenko, input_size or found.input_size)

    @classmethod
    def matching(cls, origin: Origin, encoder: str | None) -> Self:
        """The recipe that made a model's features. `encoder` is the one that the user has named, if any.

        What a model file or a coordinator says is only ever looked up in the table, and never runs remote code.
        """
        if origin.tiling is None:
            raise InputError(
                f"These features come from another tool ({origin.encoder or 'undeclared'}), so fedslide cannot "
                "make them from slides. Extract the slides with that tool, and give its files instead."
            )
        if encoder is None:
            if origin.encoder == LOCAL:
                raise InputError("The encoder is a local folder. Give that folder with --encoder.")
            if look_up(ENCODERS, origin.encoder or "", "encoder").runs_remote_code:
                raise InputError(
                    f"The encoder {origin.encoder} runs code from its makers. Allow it with --encoder {origin.encoder}."
                )
        recipe = cls.choose(
            encoder or origin.encoder or "", origin.tiling, origin.stain == "macenko", origin.input_size
        )
        recipe = replace(recipe, wanted_revision=origin.revision if isinstance(origin, FeatureSpec) else None)
        if fault := recipe.origin.mismatch(origin):
            raise InputError(
                f"This encoder would give features with {fault}. Use the same weights as the other slides had."
            )
        return recipe

    @property
    def tiling(self) -> Tiling:
        return TILINGS[self.tiling_name]

    @cached_property
    def folder(self) -> Path:
        encoder = self.encoder
        return fetch(
            encoder.repository, encoder.files, self.wanted_revision or encoder.revision, encoder.runs_remote_code
        )

    @property
    def revision(self) -> str | None:
        return None if self.encoder.name == LOCAL else revision_of(self.folder)

    @property
    def plan(self) -> Origin:
        """The origin, as far as it is known without the weights."""
        stain = "macenko" if self.macenko else "none"
        return Origin(
            encoder=self.encoder.name,
            input_size=self.input_size,
            mpp=self.tiling.mpp,
            tiling=self.tiling_name,
            stain=stain,
        )

    @cached_property
    def origin(self) -> Origin:
        # A local folder's name says nothing of its shape and preparation, so they are hashed too.
        described = ("config.json", "preprocessor_config.json") if self.encoder.name == LOCAL else ()
        return self.plan.replace(
            weights_hash=content_hash([self.folder / name for name in (*self.encoder.weights, *described)])
        )

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.origin.to_bytes()).hexdigest()[:16]
