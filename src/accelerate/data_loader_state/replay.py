# Copyright 2026 The Accelerate state-dict fork authors.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""Bring a dataloader's iterator to a saved position.

The epoch is opened again under the generators that it first started with, which gives the same order. An indexed
dataset is then skipped through by its indices alone, a dataset with state of its own by torchdata, and any other by
reading it. The private attributes of torch's and torchdata's iterators are written in this file only.
"""

from __future__ import annotations

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import RandomSampler

from . import rng
from .entry import Entry, Opening, Progress, checksum
from .setup import (
    attributes,
    custom_samplers,
    datasets,
    fetches_per_step,
    has_persistent_workers,
    is_accelerates,
    is_indexed,
    reads_data,
    samplers,
)


def holds_dataset_state(torchdata: Any) -> bool:
    return _holds(torchdata, ("dataset_state", "dataset_iter_state"))


def holds_sampler_state(torchdata: Any) -> bool:
    return _holds(torchdata, ("_index_sampler_state", "_sampler_iter_state"))


def prepare_next_epoch(loader: Any, entry: Entry, initial: rng.Initial) -> None:
    """Leave the dataloader such that its next `iter` draws exactly what it would have drawn in the saved run."""
    base = loader.base_dataloader
    before, parts = rng.take(base, initial), rng.take_parts(base) if entry.parts else {}
    with rng.preserving_globals():
        _drop_iterator(loader)
        if entry.torchdata is not None and base.num_workers == 0:
            # torchdata hands the state to the dataset when it creates an iterator, which `state_dict` does.
            base.load_state_dict(entry.torchdata)
            base.state_dict()
            _drop_iterator(loader)
        if entry.torchdata is not None and has_persistent_workers(base):
            # The workers' states date from their last batches. Their datasets have yet to see the epoch end.
            base.load_state_dict(entry.torchdata | {"_iterator_finished": False})
            deque(iter(base), maxlen=0)
        elif entry.early_opening is not None and loader.use_stateful_dataloader:
            with _as_when_opened(loader, entry.early_opening, initial):
                rng.apply(base, entry.early_opening.rng, initial)
                base.state_dict()
        else:
            _start_persistent_workers(loader, entry)
        rng.apply_parts(base, parts)
        rng.apply(base, before, initial)


def resume_epoch(
    loader: Any, entry: Entry, progress: Progress, reread_first: bool, initial: rng.Initial
) -> Iterator[Any]:
    """An iterator over the rest of the saved epoch, after the epoch's first step if `reread_first`.

    The caller puts the global generators back.
    """
    base = loader.base_dataloader
    _drop_iterator(loader)
    if entry.torchdata is None:
        _start_persistent_workers(loader, entry)
    if reads_data(loader):
        with _as_when_opened(loader, progress.opening, initial):
            iterator = _replay(loader, entry, progress, reread_first, initial)
    else:
        iterator = iter(base)
    if progress.rng_is_current:
        rng.apply(base, entry.rng, initial)
    return iterator


def _replay(loader: Any, entry: Entry, progress: Progress, reread_first: bool, initial: rng.Initial) -> Iterator[Any]:
    base, opening = loader.base_dataloader, progress.opening
    per_step = fetches_per_step(loader)
    keep = per_step if reread_first else 0
    skip = entry.batches_yielded * per_step - keep
    by_torchdata = entry.torchdata is not None
    if by_torchdata:
        base.load_state_dict(entry.torchdata)

    if is_indexed(base) and not holds_sampler_state(entry.torchdata):
        indices = _Indices(lambda: _start_sampler(base, opening, initial), keep, 0 if by_torchdata else skip)
        iterator = _iterate_with(base, indices)
        if loader.use_stateful_dataloader and not by_torchdata:
            _count_as_yielded(iterator, skip)
        batches = list(islice(iterator, keep))
        indices.advance()
    else:
        rng.apply(base, opening.rng, initial)
        iterator = iter(base)
        if opening.seed_source is None and not by_torchdata:
            rng.apply(base, opening.rng, initial)
        batches = list(islice(iterator, keep))
        if not by_torchdata:
            _consume(iterator, skip)

    if entry.batches_yielded > 0:
        # The saved run had read this step, so the global generators that were loaded are already past its draws.
        if progress.read_ahead_rng is not None:
            rng.write(base, progress.read_ahead_rng.generators)
        read_ahead = list(islice(iterator, per_step))
        _verify(base, entry, progress, read_ahead)
        batches += read_ahead
    return _prepend(batches, iterator)


class _Indices:
    """Stands in for the sampler during a resumed epoch: its first `keep` batches, then those after `skip` more."""

    def __init__(self, start: Callable[[], Iterator[Any]], keep: int, skip: int) -> None:
        self._start = start
        self._indices: Iterator[Any] | None = None
        self._keep = keep
        self._skip = skip

    def __iter__(self) -> _Indices:
        return self

    def __next__(self) -> Any:
        indices = self.advance()
        self._keep -= 1
        return next(indices)

    def advance(self) -> Iterator[Any]:
        """Make every draw that comes before the next batch's."""
        if self._indices is None:
            self._indices = self._start()
        if self._keep == 0:
            _consume(self._indices, self._skip)
            self._skip = 0
        return self._indices


def _start_sampler(base: Any, opening: Opening, initial: rng.Initial) -> Iterator[Any]:
    """Repeat the draws that torch made around the sampler's start, whatever workers this dataloader has now."""
    rng.apply(base, opening.rng, initial)
    indices = iter(base._index_sampler)
    generator = (rng.global_generators() | rng.own_generators(base)).get(opening.seed_source or "")
    if generator is not None:
        torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    if opening.sampler_starts > 1:
        indices = iter(base._index_sampler)
    # Most samplers shuffle when their first index is asked for.
    return chain(list(islice(indices, 1)), indices)


@contextmanager
def _as_when_opened(loader: Any, opening: Opening, initial: rng.Initial) -> Iterator[None]:
    """Take away, for a moment, what the samplers have gained since `opening` or only have in this run."""
    rng.apply_parts(loader.base_dataloader, opening.parts or {})
    with ExitStack() as undo:
        for index, sampler in enumerate(samplers(loader.base_dataloader)):
            path = f"samplers[{index}].generator"
            state = opening.rng.generators.get(path)
            generator = attributes(sampler).get("generator")
            if opening.before_seedable and is_accelerates(sampler, "SeedableRandomSampler"):
                generator = None if state is None else generator
                loader.set_sampler(
                    RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples, generator)
                )
                undo.callback(loader.set_sampler, sampler)
            elif state is None and isinstance(generator, torch.Generator) and path not in initial:
                # `prepare` added it for several processes. This very object is what they synchronize each epoch.
                sampler.generator = None
                undo.callback(setattr, sampler, "generator", generator)
        yield


def _iterate_with(base: Any, indices: Any) -> Any:
    """`iter(base)`, with this one epoch's indices taken from `indices`."""
    # A dataloader's sampler cannot be replaced, so the iterator comes from a copy, and the original then adopts it.
    twin = copy.copy(base)
    vars(twin)["sampler" if base.batch_sampler is None else "batch_sampler"] = indices
    if twin._iterator is not None:
        twin._iterator._index_sampler = indices
    iterator: Any = iter(twin)
    iterator._index_sampler = base._index_sampler
    base._iterator = twin._iterator
    if hasattr(base, "next_iter_state"):
        base.next_iter_state = None
    return iterator


def _count_as_yielded(iterator: Any, skipped: int) -> None:
    """Tell torchdata about the batches that it never saw, so that the dataloader's own `state_dict` stays right."""
    iterator._num_yielded += skipped
    iterator._sampler_iter_yielded += skipped
    for _, snapshot in getattr(iterator, "_main_snapshots", ()):
        snapshot["_sampler_iter_yielded"] += skipped


def _drop_iterator(loader: Any) -> None:
    base = loader.base_dataloader
    base._iterator = None
    if loader.use_stateful_dataloader:
        base.load_state_dict({})
        base.next_iter_state = None


def _start_persistent_workers(loader: Any, entry: Entry) -> None:
    """Start the workers that the saved run had, so that the next `iter` reuses them and draws no seed."""
    base = loader.base_dataloader
    if entry.workers_epoch is None or not has_persistent_workers(base):
        return
    # Their copy of the dataset never hears of a later `set_epoch`.
    epoch = loader.iteration
    loader.set_epoch(entry.workers_epoch)
    try:
        if is_indexed(base):
            _iterate_with(base, [])
        else:
            iter(base)
    finally:
        loader.set_epoch(epoch)


def _verify(base: Any, entry: Entry, progress: Progress, read_ahead: list[Any]) -> None:
    dataset = type(datasets(base)[0]).__name__
    position = f"batch {entry.batches_yielded} of epoch {entry.epoch}"
    if not read_ahead and not is_indexed(base):
        raise RuntimeError(f"The dataloader cannot resume at {position}: its dataset, {dataset}, now ends earlier.")
    if progress.read_ahead_checksum in (None, checksum(read_ahead[-1:])):
        return
    source = " or ".join([*custom_samplers(base), dataset])
    message = (
        f"The dataloader resumed at {position}, but that batch is not the one that the saved run had read. Either the "
        f"data changed, or the order of {source} depends on something that is not saved, and this epoch may repeat "
        "or miss samples. An order is restored if it follows from `set_epoch`, from a sampler's attribute that is a "
        "generator, a counter or an integer with `seed` in its name, or from draws made when the epoch starts."
    )
    if base.num_workers > 0:
        message += " Random transforms in worker processes also cause this, and leave the order intact."
    warnings.warn(message)


def _prepend(batches: list[Any], iterator: Iterator[Any]) -> Iterator[Any]:
    # Unlike `chain`, this lets go of each batch once it is used.
    while batches:
        yield batches.pop(0)
    yield from iterator


def _consume(iterator: Iterator[Any], count: int) -> None:
    next(islice(iterator, count, count), None)


def _holds(torchdata: Any, keys: tuple[str, ...]) -> bool:
    if not isinstance(torchdata, dict):
        return False
    return any(
        value is not None if key in keys else not str(key).startswith("dataset") and _holds(value, keys)
        for key, value in torchdata.items()
    )
