"""Finding tissue, reading, encoding and writing, all at once and across slides, with bounded queues between them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import cv2
import torch
from filelock import Timeout
from torch import Tensor

from fedslide.client.extraction.bag_folder import BagFolder, Outcome, Source
from fedslide.client.extraction.encoding import Encoded, Lanes
from fedslide.client.extraction.job import Job
from fedslide.client.extraction.readers import ReaderProcesses, Readers
from fedslide.client.slides.layout import Region
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.output.progress import progress, say
from fedslide.common.runtime.devices import usable_cores
from fedslide.common.runtime.threads import overlapped

MAX_READERS, PLANNERS_FOR_A_GPU = 32, 4


class Chunk(NamedTuple):
    job: Job
    regions: Sequence[Region]
    share: float
    """Of its slide."""
    is_last: bool


class Pipeline:
    def __init__(self, recipe: Recipe, folder: BagFolder, devices: Sequence[torch.device], exact: bool = False) -> None:
        self._recipe, self._folder, self._devices, self._exact = recipe, folder, devices, exact
        self._equipment: tuple[Readers, Lanes] | None = None
        self._open_jobs: set[Job] = set()
        self._outcomes: dict[str, Outcome] = {}

    def run(self, sources: Sequence[Source]) -> list[Outcome]:
        """Every slide's outcome, whether this process, another one or an earlier run produced it."""
        cv2.setNumThreads(1)  # The pipeline's own threads fill the cores.
        with progress("Extracting", len(sources)) as advance:
            while waiting := [source for source in sources if not self._settled(source, advance)]:
                self._extract(waiting, advance)
                # What is left is in another process's hands. It falls to this one if that process dies.
                if taken := [source for source in waiting if source.slide_id not in self._outcomes]:
                    with self._folder.lock(taken[0].slide_id):
                        pass
        return [self._outcomes[source.slide_id] for source in sources]

    def _settled(self, source: Source, advance: Callable[[float], None]) -> bool:
        if source.slide_id not in self._outcomes and (outcome := self._folder.finished(source)):
            self._outcomes[source.slide_id] = outcome
            advance(1)
        return source.slide_id in self._outcomes

    def _extract(self, sources: Sequence[Source], advance: Callable[[float], None]) -> None:
        if self._equipment is None:
            say(f"Encoder: {self._recipe.encoder.name}. Licence: {self._recipe.encoder.licence}.")
            with progress("Loading the encoder"):
                self._equipment = readers_for(self._devices[0]), Lanes(self._recipe, self._devices, self._exact)
        readers, lanes = self._equipment

        def read(chunk: Chunk) -> tuple[Chunk, Tensor]:
            pixels = lanes.room_for(len(chunk.regions))
            found = chunk.job.read(chunk.regions, readers, pixels.numpy()) if chunk.regions else []
            return chunk._replace(regions=found), pixels[: len(found)]

        def encode(item: tuple[Chunk, Tensor]) -> tuple[Chunk, Encoded | None]:
            return item[0], lanes.encode(item[1]) if len(item[1]) else None

        def written(encoded: Iterable[tuple[Chunk, Encoded | None]]) -> Iterator[Job]:
            for chunk, features in encoded:
                if features:
                    chunk.job.write(chunk.regions, features)
                if chunk.is_last:
                    yield chunk.job
                advance(chunk.share)

        with ExitStack() as stack:
            stack.callback(self._abandon)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            planners = PLANNERS_FOR_A_GPU if self._devices[0].type == "cuda" else 1
            jobs = stack.enter_context(closing(overlapped(_planned, self._claimed(sources, advance), planners)))
            pixels = stack.enter_context(closing(overlapped(read, _chunks(jobs, lanes.regions_at_once), readers.count)))
            encoding = overlapped(encode, pixels, lanes.count, lambda: torch.set_num_threads(lanes.threads))
            finishing = overlapped(self._finish, written(stack.enter_context(closing(encoding))), 1)
            self._outcomes |= {outcome.slide_id: outcome for outcome in stack.enter_context(closing(finishing))}

    def _finish(self, job: Job) -> Outcome:
        outcome = job.finish()
        self._open_jobs.remove(job)
        return outcome

    def _claimed(self, sources: Iterable[Source], advance: Callable[[float], None]) -> Iterator[Job]:
        for source in sources:
            job = Job(source, self._folder, self._recipe)
            try:
                job.closing.enter_context(self._folder.lock(source.slide_id).acquire(blocking=False))
            except Timeout:
                continue
            if self._settled(source, advance):
                job.closing.close()
            else:
                self._open_jobs.add(job)
                yield job

    def _abandon(self) -> None:
        while self._open_jobs:
            self._open_jobs.pop().closing.close()


def readers_for(device: torch.device) -> Readers:
    """Beside an encoder on the CPU, reading is too small a share to repay a process. Only Linux has `memfd`."""
    kind = ReaderProcesses if device.type == "cuda" and hasattr(os, "memfd_create") else Readers
    return kind(min(usable_cores(), MAX_READERS))


def _planned(job: Job) -> Job:
    job.plan()
    return job


def _chunks(jobs: Iterable[Job], size: int) -> Iterator[Chunk]:
    for job in jobs:
        regions = [] if job.failure else job.regions
        if not regions:
            yield Chunk(job, [], 1, True)
        for start in range(0, len(regions), size):
            part = regions[start : start + size]
            yield Chunk(job, part, len(part) / len(regions), start + size >= len(regions))
