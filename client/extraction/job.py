"""One slide on its way to a bag."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import compress
from uuid import uuid4

import h5py
import numpy as np

from fedslide.client.extraction.bag_folder import BagFolder, Outcome, Source
from fedslide.client.extraction.encoding import Encoded
from fedslide.client.extraction.readers import Readers
from fedslide.client.slides.layout import Layout, Region, lay_out
from fedslide.client.slides.levels import Pixels, UnreadableError
from fedslide.client.slides.macenko import Macenko
from fedslide.client.slides.picture import draw_picture
from fedslide.client.slides.regions import Order
from fedslide.client.slides.scan import Scan
from fedslide.common.encoders.feature_spec import FeatureSpec, Origin
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.files import write_file

BAG_FORMAT = 1
IN_A_BAG = {*Origin.model_fields, "width", "patches"}
MOST_UNREADABLE = 0.1
ALWAYS_FORGIVEN = 4
"""One tile can lie under this many regions of the default tiling."""
REGIONS_FOR_STAINS = 12


class Job:
    """`read` is called from many threads. Everything else is called from one at a time."""

    def __init__(self, source: Source, folder: BagFolder, recipe: Recipe) -> None:
        self.source, self._folder, self._recipe = source, folder, recipe
        self.layout: Layout | None = None
        self.failure: str | None = None
        self.closing = ExitStack()
        self._normalise: Macenko | None = None
        self._dropped: list[Region] = []
        self._file: h5py.File | None = None
        self._partial = folder.work_file(source.slide_id, "partial")
        self._name, self._written = uuid4().hex, 0

    @property
    def regions(self) -> list[Region]:
        return self.layout.regions if self.layout else []

    def plan(self) -> None:
        try:
            scan = self.closing.enter_context(Scan(self.source.path, self.source.mpp))
            scan.check_serves(self._recipe.tiling)
            layout = lay_out(scan, self._recipe.tiling)
            if self._recipe.macenko:
                samples = []
                for region in layout.regions[:: len(layout.regions) // REGIONS_FOR_STAINS + 1]:
                    with suppress(UnreadableError):
                        samples.append(layout.read(region))
                self._normalise = Macenko.fit(samples)
            self.layout = layout
            if layout.thumbnail.unreadable_share > MOST_UNREADABLE:
                self.failure = self._damaged(f"{layout.thumbnail.unreadable_share:.0%} of it")
        except Exception as error:  # Whatever one slide does to its reader, the others go on.
            self.failure = (
                str(error) if isinstance(error, InputError) else f"{self.source.path} cannot be read: {error!r}"
            )

    def read(self, regions: Sequence[Region], readers: Readers, out: Pixels) -> list[Region]:
        """The regions that could be read, whose pixels fill `out` from its start."""
        if self.failure or not self.layout:
            return []
        cuttings = list(map(self.layout.cutting, regions))
        order = Order(self.source.path.absolute(), self.source.mpp, self._name, cuttings, self._normalise)
        readable = readers.read(order, self.layout.scan, out)
        self._dropped += [region for region, is_read in zip(regions, readable, strict=True) if not is_read]
        overlap = (self._recipe.tiling.pixels // self._recipe.tiling.stride) ** 2
        forgiven = min(max(MOST_UNREADABLE * len(self.regions), ALWAYS_FORGIVEN * overlap), len(self.regions) - 1)
        if len(self._dropped) > forgiven:
            self.failure = self._damaged(f"more than {int(forgiven)} of its {len(self.regions)} regions")
        return list(compress(regions, readable))

    def _damaged(self, how_much: str) -> str:
        return f"{self.source.path} is corrupt: {how_much} cannot be decoded. Copy or scan it again."

    def write(self, regions: Sequence[Region], encoded: Encoded) -> None:
        """Features go to the disk as they come, so that memory does not grow with the slide."""
        features = encoded.features.numpy()
        if not np.isfinite(features).all():
            self.failure = f"The encoder gave NaN or infinite features for {self.source.path}. Check its weights."
        if self.failure:
            return
        parts = {
            "features": features[:, 0],
            "coords": np.array([region.box[:2] for region in regions]).round().astype(np.int64),
        }
        if features.shape[1] > 1:
            parts["patch_features"] = features[:, 1:]
        if self._file is None:
            self.closing.callback(self._partial.unlink, missing_ok=True)
            self._file = self.closing.enter_context(h5py.File(self._partial, "w", locking=False))
            for name, rows in parts.items():
                shape = (len(self.regions), *rows.shape[1:])
                self._file.create_dataset(name, shape, rows.dtype, chunks=(min(len(self.regions), 8), *shape[1:]))
            spec = FeatureSpec(**dict(self._folder.origin), width=features.shape[2], patches=features.shape[1] - 1)
            self._file.attrs.update(
                format=BAG_FORMAT, feature_spec=spec.model_dump_json(include=IN_A_BAG), precision=encoded.precision
            )
            self._file.attrs.update({"revision": self._recipe.revision} if self._recipe.revision else {})
            self._file.attrs["runtime"] = encoded.runtime
        for name, rows in parts.items():
            self._file[name][self._written : self._written + len(rows)] = rows
        self._written += len(regions)

    def finish(self) -> Outcome:
        slide_id = self.source.slide_id
        with self.closing:
            if self.failure:
                outcome = Outcome(slide_id=slide_id, status="failed", reason=self.failure)
            elif not self._written:
                outcome = Outcome(
                    slide_id=slide_id, status="empty", reason=f"No tissue was found in {self.source.path}."
                )
            else:
                outcome = Outcome(slide_id=slide_id, status="ok", regions=self._written, reason=self._losses())
            if self.layout:
                write_file(self._folder.picture(slide_id), draw_picture(self.layout, self._dropped))
            else:
                self._folder.picture(slide_id).unlink(missing_ok=True)
            if outcome.status == "ok":
                self._publish(outcome)
            self._folder.record(self.source, outcome)
        self.layout = None
        return outcome

    def _losses(self) -> str:
        if self._dropped:
            return f"Regions dropped as unreadable: {len(self._dropped)}."
        share = self.layout.thumbnail.unreadable_share if self.layout else 0
        return f"{share:.2%} of the thumbnail was unreadable, and any tissue there was dropped." if share else ""

    def _publish(self, outcome: Outcome) -> None:
        assert self._file is not None and self.layout is not None
        for dataset in self._file.values():
            dataset.resize(self._written, axis=0)
        self._file["coords"].attrs["patch_size_level0"] = self.regions[0].box.width
        self._file.attrs.update(
            reader=self.layout.reader,
            slide_origin=self.layout.scan.bounds[:2],
            slide_mpp=self.layout.scan.mpp,
            source=self.source.stamp,
            outcome=outcome.model_dump_json(),
        )
        self._file.flush()
        os.fsync(self._file.id.get_vfd_handle())
        self._file.close()
        self._partial.replace(self._folder.bag(outcome.slide_id))
