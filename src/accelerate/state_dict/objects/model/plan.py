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
"""Checks a model's saved state against the live model, and loads it."""

from __future__ import annotations

import math
from typing import Any

from torch import nn

from ...format.layout import at
from ...geometry.shard import SavedTensor, Shard
from ...torch_adapter import EXTRA_STATE
from ...transport.deliver import ReadItem
from ..base import LoadPlan
from ..context import LoadContext
from ..counterparts import check_counterparts
from ..place import place
from ..report import Report, check_own_pieces, same_values
from .live import LiveModel
from .load_code import Outcome, run_load_code


class ModelPlan(LoadPlan):
    """
    Tensors are written in place. The model's own `load_state_dict` runs only if it has more to do than that. Its hooks
    may rename, resize or supply entries, so where the state does not fit as it stands, a rehearsal has the last word.
    """

    def __init__(self, live: LiveModel, saved: dict[Any, Any], versions: list[Any], ctx: LoadContext) -> None:
        """Reports what does not fit. `versions` are the module versions that the state may have, likeliest first."""
        self.live, self.versions = live, versions[0]
        saved = self.entries_of(saved, ctx)
        quiet = Report(strict=False)
        # What the model is to be given, by bare name.
        self.state = {name: value for name, value in saved.items() if self.fits(name, value, quiet)}
        odd = [name for name in {**live.entries, **saved} if name not in self.state]
        self.missing = [name for name in odd if name not in saved]
        self.unexpected = [name for name in odd if name not in live.entries]
        unfit = [name for name in odd if name in saved and name in live.entries]

        prefixes = tuple(prefix for prefix, _ in live.load_code)
        # Load code may accept a key that does not fit, but not a frozen one that `trainable_only` has left out.
        adaptable = [
            n for n in odd if type(n) is str and n.startswith(prefixes) and (n in live.entries or n not in live.keys)
        ]
        adaptable = [name for name in adaptable if self.may_adapt(name, name in unfit)]
        # The load code of torch's own layers only upgrades old or unfit states, so it need not run for one that fits.
        self.runs_load_code = any(not origin.startswith("torch.nn.modules.") for _, origin in live.load_code) or any(
            name not in live.pieces or id(live.entries[name]) not in live.own_tensors for name in self.state
        )
        if adaptable:
            unfit = self._rehearse({name: saved[name] for name in adaptable if name in saved}, unfit, versions, ctx)
        for name in unfit:
            self.fits(name, saved[name], ctx.report)
        self._check_destinations(ctx)
        self._warn_of_lost_ties(ctx)
        self._report_keys(ctx.report)

    def entries_of(self, saved: dict[Any, Any], ctx: LoadContext) -> dict[Any, Any]:
        """What `saved` has for the model's entries."""
        saved = self.with_ties(saved, ctx.report)
        ctx.report.names[self.live.path] = list(saved)
        return saved

    def may_adapt(self, name: str, is_unfit: bool) -> bool:
        """Whether load code may decide on an entry that is missing, unexpected or unfit."""
        return True

    def with_ties(self, saved: dict[Any, Any], report: Report) -> dict[Any, Any]:
        """A tied weight needs only one of its names, which is all that safetensors files have."""
        shards, first = self.live.shards, {}  # type: ignore[var-annotated]
        if len(set(shards.values())) == len(shards):
            return saved
        for name, value in saved.items():
            if name in shards and isinstance(value, SavedTensor) and value.shape == shards[name].shape:
                twin = first.setdefault(shards[name], name)
                if saved[twin] is not value and not same_values(saved[twin], value):
                    report.mismatch(
                        (*self.live.path, name),
                        f"is tied to {twin!r} here, but the state has different values for the two. Untie them in the "
                        "model, or remove the one that is not meant.",
                    )
        tied = {name: saved[first[shard]] for name, shard in shards.items() if shard in first}
        return {**saved, **{n: v for n, v in tied.items() if getattr(saved.get(n, v), "shape", None) == v.shape}}

    def fits(self, name: Any, saved: Any, report: Report) -> bool:
        live = self.live
        if (shard := live.shards.get(name)) is not None:
            return report.fits(saved, shard.shape, shard.dtype, (*live.path, name))
        if name in live.entries and nn.parameter.is_lazy(live.entries[name]):
            report.mismatch((*live.path, name), "is uninitialized, and its module did not give it a shape.")
            return False
        return name in live.entries

    def _rehearse(self, more: dict[str, Any], unfit: list[str], versions: list[Any], ctx: LoadContext) -> list[str]:
        """Find out whether the model's load code takes `more`. Returns those of `unfit` that are still a problem."""
        live, state = self.live, {**self.state, **more}
        # `set_extra_state` may change objects that cannot be put back, so it is given what it already has.
        harmless = {
            n: live.entries[n] if n.endswith(EXTRA_STATE) and n in live.entries else v for n, v in state.items()
        }
        outcomes: list[tuple[Outcome, Any]] = []
        for candidate in versions:
            outcome = run_load_code(live, harmless, candidate, ctx, rehearsal=True)
            outcomes.append((outcome, candidate))
            if not (outcome.error or self._still_missing(outcome)):
                break
        outcome, candidate = min(outcomes, key=lambda o: (bool(o[0].error), len(self._still_missing(o[0]))))
        if outcome.error:
            why = f"{type(outcome.error).__name__}: {outcome.error}"
            ctx.report.mismatch(live.path, f"The model's own load code refuses the state. {why}")
            return [name for name in unfit if name not in more or name in why]
        if outcome.missing is None:
            return unfit

        for name, shard in live.shards.items():
            if (saved := outcome.copies.get(id(live.entries[name]))) and name not in self.state:
                ctx.report.fits(saved, saved.shape, shard.dtype, (*live.path, name))
        self.missing = self._still_missing(outcome)
        self.unexpected = [name for name in self.unexpected if name not in more] + outcome.unexpected
        self.state, self.versions, self.runs_load_code = state, candidate, True
        ctx.replacements.update(outcome.reshaped)
        return [name for name in unfit if name not in more]

    def _still_missing(self, outcome: Outcome) -> list[str]:
        live = self.live
        known = {**live.index.parameters, **live.index.buffers}
        return [
            name
            for name in outcome.missing or ()
            if (name in live.entries or name not in live.keys) and id(known.get(name)) not in outcome.copies
        ]

    def _check_destinations(self, ctx: LoadContext) -> None:
        live = self.live
        for name, value in self.state.items():
            if name in live.entries and name not in live.shards and not nn.parameter.is_lazy(live.entries[name]):
                check_counterparts(value, live.entries[name], (*live.path, name), ctx)
        absent = set(self.missing)
        for name, buffer in live.index.buffers.items():
            if name in absent or (name not in live.keys and live.materialized):
                if not nn.parameter.is_lazy(buffer) and buffer.is_meta:
                    ctx.report.mismatch(
                        (*live.path, name),
                        "is a buffer on the meta device, and the state has no values for it. Build the model under "
                        "`init_empty_weights()`, which leaves buffers real.",
                    )
            elif name in live.shards and _overlaps_itself(buffer):
                ctx.report.mismatch((*live.path, name), "is an expanded view, which cannot be written. Clone it.")
        # What the state lacks stays on the meta device, where using it is an error. Its new memory would be garbage.
        for name in absent & live.entries.keys():
            live.materialized.pop(id(live.entries[name]), None)
        ctx.replacements.update({key: new for key, (_, new) in live.materialized.items()})

    def _warn_of_lost_ties(self, ctx: LoadContext) -> None:
        live, first = self.live, {}  # type: ignore[var-annotated]
        for name, saved in self.state.items() if live.materialized else ():
            if id(live.entries.get(name)) in live.materialized:
                twin = first.setdefault(id(saved), name)
                if live.entries[twin] is not live.entries[name]:
                    ctx.warnings.append(
                        at(
                            (*live.path, name),
                            f"is one tensor with {twin!r} in the state, but not here, so training moves them apart. "
                            "`init_empty_weights()` unties weights: tie them again after it, before the load.",
                        )
                    )
                    return

    def _report_keys(self, report: Report) -> None:
        live = self.live
        for name in self.unexpected:
            report.unexpected((*live.path, name))
        for name in self.missing:
            report.missing((*live.path, name))
        if not any(getattr(live.entries.get(name), "requires_grad", True) for name in self.missing):
            if any(name in live.index.parameters for name in self.missing):
                report.hint("If the state was taken with `trainable_only=True`, load it with the same option.")

    def pairs(self) -> dict[Shard, Any]:
        """The saved tensor for each of the model's shards."""
        shards = self.live.shards
        return {shards[name]: saved for name, saved in self.state.items() if name in shards}

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        live, shards = self.live, self.live.shards
        pairs = self.pairs()
        if not self.runs_load_code:
            return [(saved, live.destination(saved, shard)) for shard, saved in pairs.items()]
        reads: list[ReadItem] = []
        if not ctx.from_main:
            check_own_pieces([(s, to) for to, s in pairs.items() if getattr(s, "shape", None) == to.shape], live.path)
        for name, value in live.entries.items():
            if name in self.state and name not in shards and not nn.parameter.is_lazy(value):
                self.state[name] = place(
                    self.state[name], live.materialized.get(id(value), (value, value))[1], reads, ctx
                )
        return reads

    def commit(self, ctx: LoadContext) -> None:
        live = self.live
        for tensor, new in live.materialized.values():
            if self.runs_load_code:
                # Load code may pass over a tensor. New memory holds garbage, which nothing could tell from weights.
                ctx.engine.tensors.local(new).fill_(math.nan if new.is_floating_point() or new.is_complex() else 0)
            ctx.engine.tensors.materialize(tensor, new)
        ctx.engine.offloaded.keep_loaded(live.module)
        self.after_write()
        if not self.runs_load_code:
            return
        outcome = run_load_code(live, self.state, self.versions, ctx, rehearsal=False)
        if outcome.error:
            raise outcome.error
        unused = [name for name in outcome.unexpected if name not in self.unexpected]
        if unused and set(self._still_missing(outcome)) - set(self.missing):
            raise RuntimeError(
                f"The model's `load_state_dict` does not take back {unused[:8]}, which its `state_dict` gives. A hook "
                "that renames entries needs a load hook that undoes it."
            )
        for name, tensor in (*live.module.named_parameters(), *live.module.named_buffers()):
            if id(tensor) in live.materialized and id(tensor) not in outcome.copies:
                if (local := ctx.engine.tensors.local(tensor)).numel() and local.isnan().all():
                    raise RuntimeError(
                        f"The model's load code has given no values to {name!r}, which was on the meta device. Build "
                        "its module outside `init_empty_weights()`, or add it to the state."
                    )

    def after_write(self) -> None:
        """Runs when the tensors that are written in place have their values, and before any load code."""

    def refresh(self, ctx: LoadContext) -> None:
        ctx.engine.after_model_load(self.live.module)


def _overlaps_itself(tensor: Any) -> bool:
    return any(stride == 0 and n > 1 for stride, n in zip(tensor.stride(), tensor.shape))
