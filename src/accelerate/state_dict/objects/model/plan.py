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
"""
Checks a model's saved state against the live model, and loads it.

Most entries are written in place, straight from the saved tensors, and the model's own `load_state_dict` runs only if it
has more to do than that. Load hooks may rename, resize or supply entries. So where the state does not fit a hooked module
as it stands, a dry run of the hooks has the last word.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ...errors import StateMismatchError
from ...format.layout import Path, at
from ...format.tree import rebuild
from ...geometry.composite import Composite
from ...geometry.shard import SavedTensor, Shard
from ...torch_adapter import EXTRA_STATE
from ...transport.comm import BUCKET_BYTES
from ...transport.deliver import ReadItem
from ..base import LoadPlan
from ..context import LoadContext
from ..counterparts import check_counterparts
from ..place import place
from ..report import Report, check_own_pieces
from .dry_run import dry_run
from .hooks import Hooks, Inputs, Outcome, Versions, load_with_hooks, make_inputs, tensors_under
from .live import LiveModel
from .quantized import ScalesPlan
from .ties import UntiePlan
from .weights import PackedWeight, Saved, SubclassWeight, Weight, unwrapped, with_ties


# Hooked modules that are no larger than this simply get real tensors. A run on placeholders would save little memory, and
# would repeat the side effects of their hooks.
_SMALL_BYTES = 4 * BUCKET_BYTES
_REPEATABLE = "Hooks on large modules run more than once, and must do the same each time."


class ModelPlan(LoadPlan):
    def __init__(
        self, live: LiveModel, saved: dict[Any, Any], versions: list[Versions], untied: UntiePlan, ctx: LoadContext
    ) -> None:
        """`versions` are the module versions that the state may have been saved with, likeliest first."""
        self.live, self.versions, self.hooks, self.untied = live, versions, Hooks(live), untied
        self.saved = saved = with_ties(unwrapped(saved, live.weights, live.path), live.weights, live.path, ctx.report)
        ctx.report.names[live.path] = list(saved)
        self.scales = ScalesPlan(live.quantized, saved, live.path, ctx)

        # 1. Sort the entries by how they compare with the model as it stands.
        quiet = Report(strict=False)
        # What the model is to be given, by bare name.
        self.state = {name: value for name, value in saved.items() if self._fits(name, value, quiet)}
        not_matching = [name for name in {**live.entries, **saved} if name not in self.state]
        self.missing = [name for name in not_matching if name not in saved]
        self.unexpected = [name for name in not_matching if name not in live.entries]
        self.unfit = [name for name in not_matching if name in saved and name in live.entries]
        for name in self.scales.without_scales:
            if name in self.state and isinstance(weight := live.weights[name], PackedWeight):
                self.scales.require_same_bytes(name, saved[name], weight.leaf)

        # 2. Find out what the hooks have to say about those that do not fit.
        self.adaptable = list(filter(self._may_adapt, not_matching))
        # Entries such as extra state can only be loaded by their module's own code, which may read the module's tensors.
        indirect = [name for name in self.state if not self._is_own_weight(name)]
        self.runs_hooks = self.hooks.must_run or bool(indirect)
        # The prefixes of the modules whose code needs the saved tensors and their own, and of those that need only
        # their own. A run on placeholders may find that they need less.
        self.needs_state = self.hooks.pre
        self.needs_tensors = (*self.hooks.post, *(name[: name.rfind(".") + 1] for name in indirect))
        # `set_extra_state` runs before the module's children are loaded, and may use them too.
        with_extra_state = tuple(name.removesuffix(EXTRA_STATE) for name in indirect if name.endswith(EXTRA_STATE))
        if with_extra_state and self._are_small(with_extra_state):
            self.needs_state += with_extra_state
        # Whether the hooks get the user's own tensors, uncopied. That takes no memory either, and runs them only once.
        self.lends = False
        # If a run on placeholders has shown that the hooks only rename: its outcome.
        self.placeholder_run: Outcome | None = None
        # A post-hook gets the live tensors at no cost, unless they have to be gathered, or copied for a dry run.
        costly = self._hooked if live.engine.partitioned or self.adaptable else self.needs_state
        if (self.runs_hooks or self.adaptable) and not self._are_small(costly):
            self.lends = not self.adaptable and self._can_lend(costly, ctx)
            if not self.lends:
                self.placeholder_run = self._try_placeholders()
        self.inputs = Inputs()
        # The saved tensor for each weight that is written in place.
        self.in_place: dict[Weight, Saved] = {}

    @property
    def runs_user_code(self) -> bool:
        return self.runs_hooks

    @property
    def _hooked(self) -> tuple[str, ...]:
        return self.needs_state + self.needs_tensors

    def _fits(self, name: Any, saved: Any, report: Report) -> bool:
        live = self.live
        if weight := live.weights.get(name):
            return weight.fits(saved, (*live.path, name), report)
        if name in live.entries and nn.parameter.is_lazy(live.entries[name]):
            report.mismatch((*live.path, name), "is uninitialized, and its module did not give it a shape.")
            return False
        return name in live.entries

    def _is_own_weight(self, name: str) -> bool:
        """Whether the entry is a parameter or a buffer itself, so that writing to it changes the model."""
        return name in self.live.weights and id(self.live.entries[name]) in self.live.own_tensors

    def _may_adapt(self, name: Any) -> bool:
        """Whether a hook may decide about an entry that is missing, unexpected or unfit."""
        live, weight = self.live, self.live.weights.get(name)
        if type(name) is not str or not name.startswith(self.hooks.pre + self.hooks.post):
            return False
        # A hook would quantize or dequantize, and could do so for each process's piece on its own.
        if isinstance(weight, PackedWeight) or (isinstance(weight, SubclassWeight) and name in self.saved):
            return False
        # No hook may bring in a frozen weight that `trainable_only` has left out.
        return name in live.entries or name not in live.keys

    def _are_small(self, prefixes: tuple[str, ...]) -> bool:
        tensors = [t for t in tensors_under(self.live, prefixes).values() if not nn.parameter.is_lazy(t)]
        return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors) <= _SMALL_BYTES

    def _can_lend(self, prefixes: tuple[str, ...], ctx: LoadContext) -> bool:
        """Whether the modules under `prefixes` and their saved tensors are both whole on this process."""
        if ctx.engine.partitioned or (ctx.from_main and ctx.size > 1):
            return False
        if any(map(ctx.engine.tensors.is_distributed, tensors_under(self.live, prefixes).values())):
            return False
        saved = [self.state[name] for name in self.live.weights if name in self.state and name.startswith(prefixes)]
        return all(isinstance(value, SavedTensor) and value.is_whole for value in saved)

    # Dry runs.

    def _proposed(self) -> dict[str, Any]:
        """The state that the model gets if its hooks accept the entries that do not fit."""
        return self.state | {name: self.saved[name] for name in self.adaptable if name in self.saved}

    def _try_placeholders(self) -> Outcome | None:
        """Spare large hooked modules their real tensors, if a dry run on placeholders shows that none is needed."""
        live, partitioned = self.live, self.live.engine.partitioned
        outcome, quiet = self._dry_runs(None), Report(strict=False)
        if outcome.lacked_values or outcome.missing is None or (outcome.error and not self.adaptable):
            return None
        for key, saved in outcome.copies.items():
            if key not in live.weight_of or not live.weight_of[key].fits(saved, (), quiet):
                return None
        self.needs_state = ()
        if partitioned and self.needs_tensors:
            if not self._dry_run(outcome.versions, None, post_hooks=True).error:
                self.needs_tensors = ()
        return outcome

    def _dry_run(self, versions: Versions, inputs: Inputs | None, post_hooks: bool) -> Outcome:
        attempt = partial(dry_run, self.live, self._proposed(), versions, inputs, self._hooked, post_hooks)
        outcome = attempt()
        # A hook that was stopped for lack of values may have used something up. It would then do nothing in the real run,
        # and nothing would show that.
        if outcome.lacked_values and not attempt().lacked_values:
            why = f"A load hook did something else when run again. {_REPEATABLE}"
            raise StateMismatchError(at(self.live.path, why))
        return outcome

    def _dry_runs(self, inputs: Inputs | None) -> Outcome:
        """The best outcome among the module versions that the state may have."""
        outcomes = []
        for versions in self.versions if self.adaptable else self.versions[:1]:
            outcome = self._dry_run(versions, inputs, post_hooks=False)
            # All that a post-hook can add to the verdict is to excuse keys.
            if self.adaptable and self.hooks.post and (self._still_missing(outcome) or outcome.unexpected):
                outcome = self._dry_run(versions, inputs, post_hooks=True)
            if (outcome.lacked_values and not inputs) or not (outcome.error or self._still_missing(outcome)):
                return outcome
            outcomes.append(outcome)
        return min(outcomes, key=lambda outcome: (bool(outcome.error), len(self._still_missing(outcome))))

    def _still_missing(self, outcome: Outcome) -> list[str]:
        """torch also lists the weights that `trainable_only` leaves out, and a tied weight that came by another name."""
        live = self.live
        known = {**live.index.parameters, **live.index.buffers}
        return [
            name
            for name in outcome.missing or ()
            if (name in live.entries or name not in live.keys) and id(known.get(name)) not in outcome.copies
        ]

    # The rest of the check.

    def values_to_check(self, ctx: LoadContext) -> list[ReadItem] | None:
        if self.placeholder_run or not self.adaptable:
            return self.scales.to_check or None
        hooked = tensors_under(self.live, self._hooked)
        entries = {n: v for n, v in self._proposed().items() if self._is_among(n, self._hooked, hooked)}
        self.inputs = make_inputs(self.live, entries, hooked, ctx)
        self.gathers = self.inputs.reads_from_other_ranks
        return self.scales.to_check + self.inputs.reads

    def _is_among(self, name: str, prefixes: tuple[str, ...], tensors: Mapping[int, torch.Tensor]) -> bool:
        """Whether an entry belongs to the modules under `prefixes`, or is tied to one of their `tensors`."""
        return name.startswith(prefixes) or id(self.live.entries.get(name)) in tensors

    def finish_check(self, ctx: LoadContext) -> None:
        live, report = self.live, ctx.report
        self.scales.finish_check(ctx)
        if self.adaptable:
            self._accept(self.placeholder_run or self._dry_runs(self.inputs), ctx)
            self.inputs, self.gathers = Inputs(), ()
        for name in self.unfit:
            self._fits(name, self.saved[name], report)
        self._check_destinations(ctx)
        self._warn_of_lost_ties(ctx)
        for name in self.unexpected:
            report.unexpected((*live.path, name))
        for name in self.missing:
            report.missing((*live.path, name))
        # Hooks may rename entries, and supply some that the state lacks. So both sides must have a tensor that was used.
        own = [name for name, value in live.entries.items() if isinstance(value, torch.Tensor)]
        saved = {name for name, v in self.saved.items() if isinstance(v, (SavedTensor, Composite, torch.Tensor))}
        has_match = bool(set(own).difference(self.missing) and saved.difference(self.unexpected))
        report.require_match(live.path, self.saved, own, has_match)
        if not any(getattr(live.entries.get(name), "requires_grad", True) for name in self.missing):
            if any(name in live.index.parameters for name in self.missing):
                report.hint("If the state was taken with `trainable_only=True`, load it with the same option.")
        for name in live.quantized:
            if name not in self.saved and name not in self.missing:
                report.mismatch((*live.path, name), "is quantized, and load code would write it without its scales.")

    def _accept(self, outcome: Outcome, ctx: LoadContext) -> None:
        """Replace the findings about the entries that do not fit with those of a dry run."""
        live, adaptable = self.live, set(self.adaptable)
        if outcome.error:
            ctx.report.mismatch(live.path, f"The model's own load code refuses the state. {outcome.error}")
            self.unfit = [name for name in self.unfit if name not in adaptable or name in outcome.error]
        elif outcome.missing is not None:
            # torch would cast a renamed entry to any dtype, such as from floats to integers.
            for name, weight in live.weights.items():
                saved = outcome.copies.get(id(live.entries[name]))
                if isinstance(saved, SavedTensor) and isinstance(weight.leaf, Shard) and name not in self.state:
                    ctx.report.fits(saved, saved.shape, weight.leaf.dtype, (*live.path, name))
            self.missing = self._still_missing(outcome)
            self.unexpected = [name for name in self.unexpected if name not in adaptable] + outcome.unexpected
            self.unfit = [name for name in self.unfit if name not in adaptable]
            self.state, self.versions, self.runs_hooks = self._proposed(), [outcome.versions], True
            ctx.replacements.update(outcome.reshaped)

    def _check_destinations(self, ctx: LoadContext) -> None:
        live = self.live
        for name in self._others():
            check_counterparts(self.state[name], live.entries[name], (*live.path, name), ctx)
        absent = set(self.missing)
        for name, buffer in live.index.buffers.items():
            if name in absent or (name not in live.keys and live.materialized):
                if not nn.parameter.is_lazy(buffer) and buffer.is_meta:
                    ctx.report.mismatch(
                        (*live.path, name),
                        "is a buffer on the meta device, and the state has no values for it. Build the model under "
                        "`init_empty_weights()`, which leaves buffers real.",
                    )
            elif name in live.weights and any(step == 0 and n > 1 for step, n in zip(buffer.stride(), buffer.shape)):
                ctx.report.mismatch((*live.path, name), "is an expanded view, which cannot be written. Clone it.")
        # What the state lacks stays on the meta device, where using it is an error. Its new memory would be garbage.
        for name in absent & live.entries.keys():
            live.materialized.pop(id(live.entries[name]), None)
        ctx.replacements.update({key: new for key, (_, new) in live.materialized.items()})

    def _others(self) -> list[str]:
        """The entries that only the model's own `load_state_dict` can take, such as extra state."""
        entries, weights = self.live.entries, self.live.weights
        return [n for n in self.state if n not in weights and n in entries and not nn.parameter.is_lazy(entries[n])]

    def _warn_of_lost_ties(self, ctx: LoadContext) -> None:
        live = self.live
        if not live.materialized:
            return
        first: dict[int, str] = {}
        for name, saved in self.state.items():
            if id(live.entries.get(name)) in live.materialized:
                twin = first.setdefault(id(saved), name)
                if live.entries[twin] is not live.entries[name]:
                    why = (
                        f"is one tensor with {twin!r} in the state, but not here, so training moves them apart. "
                        "`init_empty_weights()` unties weights: tie them again after it, before the load."
                    )
                    ctx.warnings.append(at((*live.path, name), why))
                    return

    # The load.

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads = self.scales.allocate(ctx) + self.untied.allocate()
        if self.runs_hooks:
            self._allocate_for_hooks(reads, ctx)
        else:
            self.in_place = {self.live.weights[name]: saved for name, saved in self.state.items()}
        for weight, saved in self.in_place.items():
            reads += weight.reads(saved)
        return reads

    def _allocate_for_hooks(self, reads: list[ReadItem], ctx: LoadContext) -> None:
        """Decide which entries the hooks get as real tensors. The rest are still written in place."""
        live, state = self.live, self.state
        for name in self._others():
            state[name] = place(state[name], live.with_memory(live.entries[name]), reads, ctx)
        if self.placeholder_run:
            self.in_place = {live.weight_of[key]: saved for key, saved in self.placeholder_run.copies.items()}
            real = {name: value for name, value in state.items() if not isinstance(value, (SavedTensor, Composite))}
        else:
            hooked = tensors_under(live, self.needs_state)
            real = {
                name: value
                for name, value in state.items()
                if not self._is_own_weight(name) or self._is_among(name, self.needs_state, hooked)
            }
            self.in_place = {live.weights[name]: saved for name, saved in state.items() if name not in real}
            if self.lends:
                for name, saved in real.items():
                    if isinstance(saved, SavedTensor) and saved.is_whole:
                        real[name] = saved.views[0].detach().to(saved.dtype)
            if not ctx.from_main:
                # Pieces that were saved on another layout might not add up, which a gather would find out too late.
                pairs = [(real[name], weight.leaf) for name, weight in live.weights.items() if name in real]
                plain = [(s, to) for s, to in pairs if isinstance(s, SavedTensor) and isinstance(to, Shard)]
                check_own_pieces([(s, to) for s, to in plain if s.shape == to.shape], live.path)
        self.inputs = make_inputs(live, real, tensors_under(live, self._hooked), ctx)
        self.gathers = self.inputs.reads_from_other_ranks
        reads += self.inputs.reads
        self.inputs.written_early = written = self._written_in_place()
        # The root's hooks run before or after all else, so only those of other modules can come between tied names.
        if any(self._hooked):
            names = Counter(live.weights.values())
            self.inputs.tied = [key for key in written if names[live.weight_of[key]] > 1]

    def _written_in_place(self) -> dict[int, Saved]:
        """`in_place`, by the `id` of each tensor."""
        return {key: self.in_place[weight] for key, weight in self.live.weight_of.items() if weight in self.in_place}

    def own_pieces(self) -> dict[Path, Shard]:
        found: dict[Path, Shard] = {}
        rebuild(self.saved, lambda v, path: found.setdefault(path, v) if isinstance(v, Shard) else v, ("saved",))
        for name, parameter in self.live.index.parameters.items():
            if entry := self.live.engine.partitioned.get(id(parameter)):
                found["live", name] = entry.shard
        return found

    def commit(self, ctx: LoadContext) -> None:
        live, tensors = self.live, ctx.engine.tensors
        for key, (tensor, new) in live.materialized.items():
            if live.weight_of[key] not in self.in_place:
                # A hook may pass over a tensor. New memory holds garbage, which nothing could tell from weights.
                tensors.local(new).fill_(math.nan if new.is_floating_point() or new.is_complex() else 0)
            tensors.materialize(tensor, new)
        ctx.engine.offloaded.keep_loaded(live.module)
        self.scales.commit()
        live.clear_caches()
        if self.runs_hooks:
            self._run_hooks(ctx)
        self.untied.commit()

    def _run_hooks(self, ctx: LoadContext) -> None:
        live, tensors = self.live, ctx.engine.tensors
        outcome = load_with_hooks(live, self.state, self.versions[0], self.inputs)
        self.inputs, self.gathers = Inputs(), ()
        unused = [name for name in outcome.unexpected if name not in self.unexpected]
        if unused and set(self._still_missing(outcome)) - set(self.missing):
            raise RuntimeError(
                f"The model's `load_state_dict` does not take back {unused[:8]}, which its `state_dict` gives. A hook "
                "that renames entries needs a load hook that undoes it."
            )
        # Each copy that was skipped must be one that was made in place. After a run on placeholders, so must the reverse.
        written = self._written_in_place()
        expected = written if self.placeholder_run else {key: written.get(key) for key in outcome.skipped}
        if outcome.skipped != expected:
            raise RuntimeError(
                "The model's load hooks have sent entries to other tensors than those that were written. A hook must "
                f"not replace the tensors of another module. {_REPEATABLE}"
            )
        for name, tensor in (*live.module.named_parameters(), *live.module.named_buffers()):
            if id(tensor) in live.materialized and id(tensor) not in outcome.copies:
                if (local := tensors.local(tensor)).numel() and local.isnan().all():
                    raise RuntimeError(
                        f"The model's load code has given no values to {name!r}, which was on the meta device. Build "
                        "its module outside `init_empty_weights()`, or add it to the state."
                    )

    def refresh(self, ctx: LoadContext) -> None:
        ctx.engine.after_model_load(self.live.module)
