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
"""Brings a new iterator of a dataloader to a saved position.

There are three ways to pass over the batches that were done. For an indexed dataset only the sampler runs, and no sample
is read. A dataset or a sampler with state of its own is put at its position by torchdata. Any other iterable dataset has
to be read again.

The private attributes of torch's and torchdata's iterators are written only here and in `workers`.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice

import torch
from torch.utils.data import RandomSampler

from . import snapshot
from .checksums import checksum, unsaved_changes
from .entry import Entry, EpochStart, Progress
from .generators import all_generators, set_states
from .snapshot import InitialValues
from .structure import PreparedDataLoader, Structure, attributes, is_accelerate
from .workers import OpenIterator, Restore, SetGenerators, open_iterator, restoring_tasks


# Where torchdata's state keeps the dataset's own state, and the sampler's.
DATASET_KEYS = ("dataset_state", "dataset_iter_state")
SAMPLER_KEYS = ("_index_sampler_state", "_sampler_iter_state")


def holds(torchdata: object, keys: tuple[str, ...]) -> bool:
    """Whether torchdata's state has a value under one of `keys`, at any depth outside the dataset's own state."""
    return isinstance(torchdata, dict) and any(
        value is not None if key in keys else not str(key).startswith("dataset") and holds(value, keys)
        for key, value in torchdata.items()
    )


def prepare_next_epoch(loader: PreparedDataLoader, entry: Entry, initial: InitialValues) -> None:
    """For an entry from between two epochs: make the next `iter` draw what it would have drawn in the saved run.

    That depends on whether the saved run already had an iterator to reuse, so such an iterator is created here.
    """
    structure, base = Structure(loader, None), loader.base_dataloader
    rng = snapshot.take(structure, initial)
    state_dicts = snapshot.get_state_dicts(structure) if entry.state_dicts else {}
    restore = Restore(entry.workers.seed, entry.workers.current, after_epochs=1) if entry.workers else None
    _drop_iterator(structure)
    if entry.torchdata is not None and base.num_workers == 0:
        # torchdata hands the state to the dataset when it creates an iterator, which `state_dict` does.
        base.load_state_dict(entry.torchdata)
        base.state_dict()
        _drop_iterator(structure)
    if entry.torchdata is not None and structure.persistent:
        # The workers' states date from their last batches, so their datasets have yet to see the epoch end.
        base.load_state_dict(entry.torchdata | {"_iterator_finished": False})
        deque(open_iterator(structure, restore).batches, maxlen=0)
    elif entry.early_start is not None and loader.use_stateful_dataloader:
        with _rewound_to(loader, entry.early_start, initial) as rewound:
            create_early_iterator(rewound)
    else:
        _start_persistent_workers(loader, structure, entry, restore, initial)
    snapshot.load_state_dicts(structure, state_dicts)
    snapshot.apply(structure, rng, initial)


def create_early_iterator(structure: Structure) -> None:
    """Create the iterator that torchdata's `state_dict` would create and keep for the first loop, with a log."""
    open_iterator(structure)
    structure.base._initial_iter_for_state_dict = True


def resume_epoch(
    loader: PreparedDataLoader, entry: Entry, progress: Progress, with_first_step: bool, initial: InitialValues
) -> OpenIterator:
    """For an entry from the middle of an epoch: an iterator over the rest of that epoch.

    With `with_first_step`, the epoch's first step comes before the rest, for a dispatcher to pad its last batch with.
    This draws from the global generators, which the caller has to undo.
    """
    structure, base, start = Structure(loader, None), loader.base_dataloader, progress.epoch_start
    by_torchdata = entry.torchdata is not None
    # These count batches of `base`: those that were done, those to read again, and those to pass over.
    done = entry.batches_yielded * structure.reads_per_step
    keep = structure.reads_per_step if with_first_step else 0
    skip = 0 if by_torchdata else done - keep
    # torchdata starts its workers at the position. Other workers start at the beginning of the epoch.
    workers = entry.workers
    restore = Restore(workers.seed, workers.current if by_torchdata else workers.at_start) if workers else None

    # 1. Put back what the saved epoch found when it started, and what loops inside it have left behind.
    _drop_iterator(structure)
    starts_workers = start.seed_source is not None and entry.workers_epoch == entry.epoch
    if not by_torchdata and not starts_workers:
        _start_persistent_workers(loader, structure, entry, restore, initial)
    if entry.nested_loops and progress.inner_loop_ended is not False:
        loader.end_of_dataloader = not structure.dispatched
        loader.end()
    loader.iteration += entry.nested_loops
    if not structure.reads_data:
        return open_iterator(structure)

    with _rewound_to(loader, start, initial) as structure:
        # 2. Create the iterator, and pass over the batches that were done.
        if by_torchdata:
            base.load_state_dict(entry.torchdata)
        if structure.indexed and not holds(entry.torchdata, SAMPLER_KEYS):
            # The workers never see the skipped indices, so they are sent the states that those would have led to.
            tasks = restoring_tasks(workers, keep) if workers and not by_torchdata else []
            indices = _RemainingIndices(lambda: _start_sampler(structure, start, initial), keep, tasks, skip)
            opened = open_iterator(structure, restore, indices)
            _count_as_yielded(opened, skip - len(tasks))
            batches = list(islice(opened.batches, keep))
            deque(islice(opened.batches, len(tasks)), maxlen=0)
            indices.advance()
        else:
            opened = open_iterator(structure, restore)
            if start.seed_source is None and not by_torchdata:
                # The saved epoch reused an iterator, and so did not draw the seed that this new iterator has drawn.
                snapshot.apply(structure, start.rng, initial)
            batches = list(islice(opened.batches, keep))
            deque(islice(opened.batches, skip), maxlen=0)
        if opened.log:
            opened.log.seek(done, workers.next_worker if workers and by_torchdata else None)
        # 3. Repeat the read that the saved run had made ahead. The loaded generators are already past its draws.
        if done:
            if progress.read_ahead_rng is not None:
                set_states(all_generators(structure.owners), progress.read_ahead_rng.generators)
            batches += islice(opened.batches, structure.reads_per_step)

    # 4. Go forward to the moment of the checkpoint.
    if progress.rng_is_current:
        # The training loop may have changed a sampler, as by giving it losses. A sampler that the replay has already
        # brought to the saved state is left alone, since a load might disturb its running iterator.
        changed = snapshot.changed_state_dicts(entry.state_dicts, snapshot.get_state_dicts(structure))
        snapshot.load_state_dicts(structure, changed)
        snapshot.apply(Structure(loader, None), entry.rng, initial)
    if done:
        _verify(Structure(loader, None), entry, progress, batches[keep:])
    # Unlike a chain with the list itself, this lets go of each batch once it is used.
    return opened._replace(batches=chain((batches.pop(0) for _ in range(len(batches))), opened.batches))


class _RemainingIndices:
    """Stands in for the sampler in a resumed epoch. It gives `keep` batches, then `tasks`, and then leaves out `skip`.

    The sampler is started only when an index is needed, which is after torch's own draw of a seed for the workers.
    """

    def __init__(
        self, start_sampler: Callable[[], Iterator[object]], keep: int, tasks: list[SetGenerators], skip: int
    ) -> None:
        self._start_sampler, self._keep, self._tasks, self._skip = start_sampler, keep, deque(tasks), skip
        self._indices: Iterator[object] | None = None

    def __iter__(self) -> _RemainingIndices:
        return self

    def __next__(self) -> object:
        indices = self.advance()
        if self._keep == 0 and self._tasks:
            return self._tasks.popleft()
        self._keep -= 1
        return next(indices)

    def advance(self) -> Iterator[object]:
        """Make every draw of the sampler that comes before those for the next batch."""
        self._indices = self._indices or self._start_sampler()
        if self._keep == 0:
            deque(islice(self._indices, self._skip), maxlen=0)
            self._skip = 0
        return self._indices


def _start_sampler(structure: Structure, start: EpochStart, initial: InitialValues) -> Iterator[object]:
    """Start the sampler with the draws that torch made around it in the saved run, whatever workers there are now."""
    snapshot.apply(structure, start.rng, initial)
    indices = iter(structure.base._index_sampler)
    if isinstance(generator := all_generators(structure.owners).get(start.seed_source or ""), torch.Generator):
        torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    if start.sampler_starts > 1:
        indices = iter(structure.base._index_sampler)
    # Most samplers shuffle only when their first index is asked for.
    return chain(list(islice(indices, 1)), indices)


@contextmanager
def _rewound_to(loader: PreparedDataLoader, start: EpochStart, initial: InitialValues) -> Iterator[Structure]:
    """Go back to `start`. Inside the block, the samplers also lack what `prepare` had not given them at that moment."""
    structure = Structure(loader, None)
    snapshot.load_state_dicts(structure, start.state_dicts)
    with ExitStack() as undo:
        for index, sampler in enumerate(structure.samplers):
            generator = attributes(sampler).get("generator")
            had_generator = f"samplers[{index}].generator" in start.rng.generators
            is_synchronized = generator is not None and generator is getattr(loader, "synchronized_generator", None)
            if start.before_seedable and is_accelerate(sampler, "SeedableRandomSampler"):
                arguments = sampler.data_source, sampler.replacement, sampler.num_samples
                loader.set_sampler(RandomSampler(*arguments, generator if had_generator else None))
                undo.callback(loader.set_sampler, sampler)
            elif is_synchronized and not had_generator:
                # The saved run had one rank, and shuffled with the global generator. `prepare` has added this
                # generator for several ranks, which synchronize this very object in each later epoch.
                sampler.generator = None
                undo.callback(setattr, sampler, "generator", generator)
        structure = Structure(loader, None)
        snapshot.apply(structure, start.rng, initial)
        yield structure


def _count_as_yielded(opened: OpenIterator, skipped: int) -> None:
    """Tell torchdata about the batches that it never saw, so that the dataloader's own `state_dict` stays right."""
    if hasattr(iterator := opened.inner, "_sampler_iter_yielded"):
        iterator._num_yielded += skipped
        for counts in (vars(iterator), *(state for _, state in getattr(iterator, "_main_snapshots", ()))):
            counts["_sampler_iter_yielded"] += skipped


def _drop_iterator(structure: Structure) -> None:
    """Make the dataloader forget the iterator that it would reuse, and a state that torchdata has yet to load."""
    structure.base._iterator = None
    if hasattr(structure.base, "next_iter_state"):
        structure.base.next_iter_state, structure.base._initial_iter_for_state_dict = None, False


def _start_persistent_workers(
    loader: PreparedDataLoader, structure: Structure, entry: Entry, restore: Restore | None, initial: InitialValues
) -> None:
    """Start the persistent workers that the saved run had, so that the next `iter` reuses them and draws no seed."""
    if entry.workers_epoch is None or not structure.persistent:
        return
    with ExitStack() as undo:
        # The workers' copies of the dataset never hear of a later `set_epoch`.
        undo.callback(loader.set_epoch, loader.iteration)
        loader.set_epoch(entry.workers_epoch)
        if entry.workers_start is not None:
            snapshot.apply(structure, entry.workers_start.rng, initial)
        # Each `iter` makes the workers repeat what an iterable dataset did at the start of an earlier epoch.
        epochs = 1 if structure.indexed else max(entry.workers_loops, 1)
        restore = restore._replace(after_epochs=epochs) if restore else None
        for _ in range(epochs):
            open_iterator(structure, restore, [] if structure.indexed else None)


def _verify(structure: Structure, entry: Entry, progress: Progress, read_ahead: list[object]) -> None:
    """Check that the replay has arrived at the batch that the saved run had read ahead."""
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
            f"the data has changed or is transformed with a generator that is not saved, the order of {source} depends "
            "on something that is not saved, and this epoch may repeat or miss samples. Keep that in its `state_dict`."
        )
    elif progress.rng_is_current:
        for warning in unsaved_changes(structure, entry.checksums):
            warnings.warn(warning)
