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
"""Brings a dataloader's iterator to a saved position.

An indexed dataset is skipped through by its indices alone, a dataset with state of its own by torchdata, and any other
by reading it. The private attributes of torch's and torchdata's iterators are written in this file only.
"""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import RandomSampler

from . import snapshot
from .entry import Entry, Opening, Progress, checksum
from .snapshot import Initial
from .structure import Structure, attributes, is_ours


DATASET_KEYS = ("dataset_state", "dataset_iter_state")
SAMPLER_KEYS = ("_index_sampler_state", "_sampler_iter_state")


def holds(torchdata: Any, keys: tuple[str, ...]) -> bool:
    """Whether torchdata's state has anything under one of `keys`."""
    return isinstance(torchdata, dict) and any(
        value is not None if key in keys else not str(key).startswith("dataset") and holds(value, keys)
        for key, value in torchdata.items()
    )


def prepare_next_epoch(loader: Any, entry: Entry, initial: Initial) -> None:
    """Leave the dataloader such that its next `iter` draws exactly what it would have drawn in the saved run."""
    structure, base = Structure(loader, None), loader.base_dataloader
    before, parts = snapshot.take(structure, initial), snapshot.take_parts(structure) if entry.parts else {}
    _drop_iterator(base)
    if entry.torchdata is not None and base.num_workers == 0:
        # torchdata hands the state to the dataset when it creates an iterator, which `state_dict` does.
        base.load_state_dict(entry.torchdata)
        base.state_dict()
        _drop_iterator(base)
    if entry.torchdata is not None and structure.persistent:
        # The workers' states date from their last batches. Their datasets have yet to see the epoch end.
        base.load_state_dict(entry.torchdata | {"_iterator_finished": False})
        deque(iter(base), maxlen=0)
    elif entry.early_opening is not None and loader.use_stateful_dataloader:
        with _as_when_opened(loader, entry.early_opening, initial):
            base.state_dict()
    else:
        _start_workers(loader, structure, entry, initial)
    snapshot.apply_parts(structure, parts)
    snapshot.apply(structure, before, initial)


def resume_epoch(loader: Any, entry: Entry, progress: Progress, with_first: bool, initial: Initial) -> Iterator[Any]:
    """The rest of the saved epoch, after its first step if `with_first`. The caller undoes the global draws."""
    structure, base, opening = Structure(loader, None), loader.base_dataloader, progress.opening
    by_torchdata, done = entry.torchdata is not None, entry.batches_yielded * structure.reads_per_step
    keep = structure.reads_per_step * with_first
    skip = 0 if by_torchdata else done - keep
    _drop_iterator(base)
    starts_workers = opening.seed_source is not None and entry.workers_epoch == entry.epoch
    if not by_torchdata and not starts_workers:
        _start_workers(loader, structure, entry, initial)
    loader.end_of_dataloader = entry.inner_passes > 0 and not structure.dispatched  # As the inner pass left it.
    loader.iteration += entry.inner_passes
    if not structure.reads_data:
        return iter(base)
    with _as_when_opened(loader, opening, initial) as structure:
        if by_torchdata:
            base.load_state_dict(entry.torchdata)
        if structure.indexed and not holds(entry.torchdata, SAMPLER_KEYS):
            indices = _Indices(lambda: _start_sampler(structure, opening, initial), keep, skip)
            iterator = _iterate_with(base, indices, skip)
            batches = list(islice(iterator, keep))
            indices.advance()
        else:
            iterator = iter(base)
            if opening.seed_source is None and not by_torchdata:
                snapshot.apply(structure, opening.rng, initial)
            batches = list(islice(iterator, keep))
            next(islice(iterator, skip, skip), None)
        if done:
            # The saved run had read this step, so the global generators that were loaded are already past its draws.
            if progress.read_ahead_rng is not None:
                snapshot.write(snapshot.all_generators(structure), progress.read_ahead_rng.generators)
            batches += islice(iterator, structure.reads_per_step)
    if progress.rng_is_current:
        # The loop may have changed a sampler, as by giving it losses. One that the replay has put right is left alone.
        snapshot.apply_parts(structure, snapshot.changed_parts(entry.parts, snapshot.take_parts(structure)))
        snapshot.apply(Structure(loader, None), entry.rng, initial)
    if done:
        _verify(Structure(loader, None), entry, progress, batches[keep:])
    # Unlike `chain(batches, iterator)`, this lets go of each batch once it is used.
    return chain((batches.pop(0) for _ in range(len(batches))), iterator)


class _Indices:
    """Stands in for the sampler during a resumed epoch: its first `keep` batches, then those after `skip` more."""

    def __init__(self, start: Callable[[], Iterator[Any]], keep: int, skip: int) -> None:
        self._start, self._keep, self._skip = start, keep, skip
        self._indices: Iterator[Any] | None = None

    def __iter__(self) -> "_Indices":
        return self

    def __next__(self) -> Any:
        indices = self.advance()
        self._keep -= 1
        return next(indices)

    def advance(self) -> Iterator[Any]:
        """Make every draw that comes before the next batch's."""
        self._indices = self._indices or self._start()
        if self._keep == 0:
            next(islice(self._indices, self._skip, self._skip), None)
            self._skip = 0
        return self._indices


def _start_sampler(structure: Structure, opening: Opening, initial: Initial) -> Iterator[Any]:
    """Repeat the draws that torch made around the sampler's start, whatever workers this dataloader has now."""
    snapshot.apply(structure, opening.rng, initial)
    indices = iter(structure.base._index_sampler)
    if generator := snapshot.all_generators(structure).get(opening.seed_source or ""):
        torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    if opening.sampler_starts > 1:
        indices = iter(structure.base._index_sampler)
    # Most samplers shuffle when their first index is asked for.
    return chain(list(islice(indices, 1)), indices)


@contextmanager
def _as_when_opened(loader: Any, opening: Opening, initial: Initial) -> Iterator[Structure]:
    """Go back to `opening`. For a moment, take away what the samplers have gained since or only have in this run."""
    structure = Structure(loader, None)
    snapshot.apply_parts(structure, opening.parts)
    with ExitStack() as undo:
        for index, sampler in enumerate(structure.samplers):
            path, generator = f"samplers[{index}].generator", attributes(sampler).get("generator")
            had_one = path in opening.rng.generators
            if opening.before_seedable and is_ours(sampler, "SeedableRandomSampler"):
                arguments = sampler.data_source, sampler.replacement, sampler.num_samples
                loader.set_sampler(RandomSampler(*arguments, generator if had_one else None))
                undo.callback(loader.set_sampler, sampler)
            elif (
                not had_one and generator is not None and generator is getattr(loader, "synchronized_generator", None)
            ):
                # `prepare` added it for several processes. This very object is what they synchronize each epoch.
                sampler.generator = None
                undo.callback(setattr, sampler, "generator", generator)
        structure = Structure(loader, None)
        snapshot.apply(structure, opening.rng, initial)
        yield structure


def _iterate_with(base: Any, indices: Any, skipped: int = 0) -> Any:
    """`iter(base)`, with this one epoch's indices taken from `indices`."""
    # A dataloader's sampler cannot be replaced, so the iterator comes from a copy, and the original then adopts it.
    twin = copy.copy(base)
    vars(twin)["sampler" if base.batch_sampler is None else "batch_sampler"] = indices
    if twin._iterator is not None:
        twin._iterator._index_sampler = indices
    iterator: Any = iter(twin)
    iterator._index_sampler, base._iterator = base._index_sampler, twin._iterator
    if hasattr(base, "next_iter_state"):
        # Tell torchdata about the batches that it never saw, so that the dataloader's own `state_dict` stays right.
        base.next_iter_state = None
        iterator._num_yielded += skipped
        for counts in (vars(iterator), *(state for _, state in getattr(iterator, "_main_snapshots", ()))):
            counts["_sampler_iter_yielded"] += skipped
    return iterator


def _drop_iterator(base: Any) -> None:
    base._iterator = None
    if hasattr(base, "next_iter_state"):
        base.next_iter_state, base._initial_iter_for_state_dict = None, False


def _start_workers(loader: Any, structure: Structure, entry: Entry, initial: Initial) -> None:
    """Start the persistent workers that the saved run had, so that the next `iter` reuses them and draws no seed."""
    if entry.workers_epoch is None or not structure.persistent:
        return
    with ExitStack() as undo:
        # Their copy of the dataset never hears of a later `set_epoch`.
        undo.callback(loader.set_epoch, loader.iteration)
        loader.set_epoch(entry.workers_epoch)
        if structure.indexed:
            _iterate_with(structure.base, [])
            return
        if entry.workers_opening is not None:
            snapshot.apply(structure, entry.workers_opening.rng, initial)
        # Each start makes the workers repeat the draws that began an earlier pass.
        for _ in range(max(entry.workers_passes, 1)):
            iter(structure.base)


def _verify(structure: Structure, entry: Entry, progress: Progress, read_ahead: list[Any]) -> None:
    position = f"batch {entry.batches_yielded} of epoch {entry.epoch}"
    source = " or ".join(structure.ordering_names()) or "its sampler"
    if not read_ahead and not structure.indexed:
        raise RuntimeError(
            f"The dataloader cannot resume at {position}: its dataset, {source}, now ends earlier. Restore the data, "
            "or call `dataloader.restart_epoch()`."
        )
    if progress.read_ahead_checksum not in (None, checksum(read_ahead[-1:])):
        warnings.warn(
            f"The dataloader resumed at {position}, but that batch is not the one that the saved run had read. Unless "
            f"the data has changed or workers transform it at random, the order of {source} depends on something "
            "that is not saved, and this epoch may repeat or miss samples. Keep that in its `state_dict`."
        )
    elif progress.rng_is_current:
        for warning in snapshot.unsaved_changes(structure, entry.checksums):
            warnings.warn(warning)
