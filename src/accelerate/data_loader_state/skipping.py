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
"""Makes `skip_first_batches` work together with a loaded position, so that no batch is skipped twice.

`skip_first_batches` makes a new dataloader, here called `skipping`, from the prepared dataloader, here called `source`.
A script that counts its own batches asks it for the position that a load has already restored in `source`. The loop
over `skipping` is then passed on to `source`. Any skip that would not give the batches of an uninterrupted run raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from .structure import PreparedDataLoader, Structure, is_accelerate
from .tracker import skipped_by_sampler, tracker_of, trackers, untraced


# Both are keyed by `base_dataloader`. The first has the source of each skipping dataloader, and the second the epoch
# that `set_epoch` was last given.
_sources: weakref.WeakKeyDictionary[object, weakref.ref[PreparedDataLoader]] = weakref.WeakKeyDictionary()
_epochs_set: weakref.WeakKeyDictionary[object, int | None] = weakref.WeakKeyDictionary()
# Without `set_epoch`, a script whose count says "batch 0 of the next epoch" would spend that epoch on an empty loop.
_ADVICE = (
    "Iterate over the dataloader that `prepare` returned, without `skip_first_batches`, and call its `set_epoch` "
    "before each epoch."
)


@untraced
def record_epoch(loader: PreparedDataLoader, epoch: int) -> None:
    """`set_epoch` calls this, since `iteration` does not show whether the script has set it to the value that it had."""
    _epochs_set[loader.base_dataloader] = epoch


def share_position(source: PreparedDataLoader, skipping: PreparedDataLoader, num_batches: int) -> None:
    """Count the batches of a dataloader from `skip_first_batches` as those of `source`, whose state gets saved."""
    if is_accelerate(source, "DataLoaderShard", "DataLoaderDispatcher"):
        old, new = source.base_dataloader, skipping.base_dataloader
        _sources[new] = _sources.get(old, weakref.ref(source))
        _epochs_set[new] = _epochs_set.get(old)
        trackers[new] = tracker_of(source)
        skipped_by_sampler[new] = skipped_by_sampler.get(old, 0) + num_batches - skipping.skip_batches
        _require_loaded_position(skipping, source)


def resuming_source(loader: PreparedDataLoader) -> PreparedDataLoader | None:
    """Before a loop over `loader`: the source to pass the loop on to, if `loader` skips to a loaded position."""
    reference, tracker = _sources.get(loader.base_dataloader), tracker_of(loader)
    if reference is None:
        return None
    source = reference()
    if source is not None and _loaded_position(source) is not None:
        _require_loaded_position(loader, source)
        _require_set_epoch(loader)
        tracker.resumed_by_skipping = True
        return source
    if tracker.resumed_by_skipping:
        if count := _count(loader):
            raise ValueError(
                "`skip_first_batches` has already skipped to the position that was loaded into this dataloader, and "
                f"this loop would leave out {count} batches again. {_ADVICE}"
            )
        _require_set_epoch(loader)
    return None


def pass_on(batches: Iterator[object], source: PreparedDataLoader, skipping: PreparedDataLoader) -> Iterator[object]:
    """Yield the `batches` of `source`, and give `skipping` the attributes that a loop of its own would have set."""
    for batch in batches:
        skipping.end_of_dataloader, skipping.remainder = source.end_of_dataloader, source.remainder
        yield batch
        del batch
    skipping.iteration = source.iteration


def refuse_skipping_twice(loader: PreparedDataLoader) -> None:
    """For a loop that was not passed on, as none is on XLA: raise if both `loader` and a loaded state would skip."""
    if loader.base_dataloader in skipped_by_sampler or loader.skip_batches:
        if _loaded_position(loader) is not None:
            raise ValueError(f"{_describe_position(loader)} {_ADVICE}")


def _require_loaded_position(skipping: PreparedDataLoader, source: PreparedDataLoader) -> None:
    """If `source` has a loaded position, raise unless `skipping` starts there."""
    position = _loaded_position(source)
    if position is None:
        return
    # For an indexed dataset, `skip_first_batches` counts the sampler's batches, of which a dispatcher joins several.
    structure = Structure(source)
    fitting = position * structure.reads_per_step if structure.indexed else position
    if (skipping.iteration, _count(skipping)) != (source.iteration, fitting):
        raise ValueError(
            f"{_describe_position(source)} For `skip_first_batches` that is a count of {fitting}, but it skips "
            f"{_count(skipping)} batches of epoch {skipping.iteration}. {_ADVICE}"
        )


def _require_set_epoch(skipping: PreparedDataLoader) -> None:
    """A loop that is passed on advances the epoch of the source, and no other skipping loop does.

    The state does not say which kind of loop the saved run had, so only the script can tell which epoch comes next.
    """
    if _epochs_set[skipping.base_dataloader] != skipping.iteration and Structure(skipping).depends_on_epoch():
        raise ValueError(
            "The order of this dataloader depends on the epoch, which a loop over `skip_first_batches` does not count. "
            "To resume that way, call `dataloader.set_epoch(epoch)` in each epoch, and `skip_first_batches` after that."
        )


def _count(skipping: PreparedDataLoader) -> int:
    return skipped_by_sampler[skipping.base_dataloader] + skipping.skip_batches


def _loaded_position(loader: PreparedDataLoader) -> int | None:
    """How many batches a loaded state makes the next loop leave out, or `None` if that loop is a whole epoch."""
    tracker = tracker_of(loader)
    entry = tracker.pending(loader)
    if entry is None:
        return None
    if entry.progress is not None:
        return entry.batches_yielded
    return entry.open_loop_length if tracker.ends_epoch(loader) else None


def _describe_position(loader: PreparedDataLoader) -> str:
    return (
        f"This dataloader already resumes at batch {_loaded_position(loader)} of epoch {loader.iteration}, from the "
        "state that was loaded into it."
    )
