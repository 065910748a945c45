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
"""A load: read, check, allocate, and only then write."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..api import LoadResult
from ..errors import ProcessLostError, StateMismatchError, name_processes
from ..format.layout import show
from ..geometry.shard import CPU, SavedTensor
from ..objects.base import LoadPlan, Section, Target
from ..objects.context import LoadContext
from ..objects.report import check_own_pieces
from ..targets import Targets, kind_of, open_call
from ..transport.call import Call, without_autograd
from ..transport.deliver import plan_deliveries
from .source import BaseSource, Outline, is_empty


if TYPE_CHECKING:
    from ...accelerator import Accelerator


ONE_STATE = "Pass the state on the main process alone, with `None` on all others, or the same state on every process."


class BaseLoad(LoadContext):
    source_class: type[BaseSource]
    open_call = staticmethod(open_call)
    # What a user who has passed a path is told to call.
    reader = "torch.load(path, weights_only=True)"

    def __init__(
        self, accelerator: Accelerator, call: Call, targets: Targets, trainable_only: bool, **options: Any
    ) -> None:
        super().__init__(accelerator, call, targets.models, trainable_only, **options)
        self.targets = targets
        # Those of the state that this process was given.
        self.tensors: Sequence[SavedTensor] = ()

    @classmethod
    @without_autograd()
    def run(
        cls, accelerator: Accelerator, state: Any, into: Any, *, strict: bool, map_location: Any, trainable_only: bool
    ) -> tuple[LoadResult, list[str]]:
        """Load `state` into `into`. Also returns the warnings to give."""
        strict, trainable_only, given = bool(strict), bool(trainable_only), not is_empty(state)

        def read_arguments(call: Call) -> Targets:
            default_device(map_location, accelerator.device, accelerator.num_processes)
            _check_arguments(state, into, cls.reader)
            is_main = call.comm.rank == 0
            call.flags = [given and is_main, given and not is_main, not given, state is None]
            return Targets(into, accelerator)

        options = f"{strict=}, {map_location=}, {trainable_only=}"
        call, targets = cls.open_call(accelerator, "load_from_state_dict", options, read_arguments)
        device = default_device(map_location, accelerator.device, accelerator.num_processes)
        from_main = _main_is_source(call, given)

        with call.step():
            load = cls(accelerator, call, targets, trainable_only, strict=strict, device=device, from_main=from_main)
            source = None if from_main and load.rank else load.read(state)
            blob = pickle.dumps(source.outline) if source and from_main else b""
        if from_main:
            blob = call.comm.broadcast(blob)
        elif source and load.size > 1:
            load.compare_sources(source)

        with call.step() as checking:
            plans = load.check(source.outline if source else pickle.loads(blob))
            result = load.report.result
            checking.compare = repr([result.missing_keys, result.unexpected_keys])
        load.write(plans, load.allocate(plans, agree=not checking.differs or load.may_differ()))
        if load.runtime.is_lazy:
            # Otherwise what hooks and custom objects copied would become part of the first training step's graph.
            with call.step("Every target had been written by then."):
                load.runtime.run_pending()
        call.comm.leave()
        result.values = targets.values(load.values)
        return result, load.warnings

    def read(self, state: Any) -> BaseSource:
        source = self.source_class(self.targets, self)
        source.read(state)
        self.tensors = source.tensors
        return source

    def compare_sources(self, source: BaseSource) -> None:
        """Runs on every process if each of several reads for itself, and may communicate."""

    def check(self, outline: Outline) -> dict[Target, LoadPlan]:
        """A plan for each target that has something to load, in the order of loading."""
        report = self.report
        by_path = {target.path: target for target in self.targets.all}
        for path, header in outline.absent.items():
            if path in by_path:
                by_path[path].check_absent(header, self)
            elif any(inner[: len(path)] == path for inner in by_path):
                report.missing(path)
        for path in outline.unexpected:
            report.unexpected(path)
        for path, why in outline.skipped.items():
            if why:
                self.skip(path, why)
            else:
                report.skipped(path)
        if outline.absent and not outline.sections:
            report.hint("If this is the state of one object, pass that object as the second argument.")

        plans = {}
        # Models first, since their load can change the shapes that an optimizer has to fit.
        for target in sorted(self.targets.all, key=lambda target: target.kind != "model"):
            try:
                if plan := self.check_target(target, outline.sections.get(target.path)):
                    plans[target] = plan
            except StateMismatchError as error:
                report.mismatch((), str(error))
        return {target: plans[target] for target in sorted(plans, key=lambda target: target.load_order)}

    def check_target(self, target: Target, section: Section | None) -> LoadPlan | None:
        return None if section is None else target.check(section, self)

    def may_differ(self) -> bool:
        """Runs on every process if they lack or pass over different keys. Returns whether the load may go on."""
        return False

    def allocate(self, plans: dict[Target, LoadPlan], agree: bool) -> list[Callable[[], None]]:
        """Raise what the checks have found, or make room. Returns what delivers the tensors of each plan."""
        with self.call.step() as step:
            self.report.raise_if_any()
            self.engine.before_load()
            mover = self.runtime.mover(sends=self.from_main)
            reads = {target: plan.allocate(self) for target, plan in plans.items()}
            for target in () if self.from_main else plans:
                check_own_pieces(reads[target], target.path)
            step.compare = repr([target.path for target in plans])
        if step.differs or not agree:
            raise StateMismatchError(
                f"The processes do not agree on what the state has, and nothing was loaded. {ONE_STATE}"
            )
        return plan_deliveries(list(reads.values()), self.tensors, self.from_main, self.call, mover)

    def write(self, plans: dict[Target, LoadPlan], deliveries: list[Callable[[], None]]) -> None:
        done: list[str] = []
        for (target, plan), deliver in zip(plans.items(), deliveries):
            name = show(target.path) or f"the {target.kind}"
            note = (
                f"This happened while loading {name}, which may be partly written. "
                f"Loaded by then: {', '.join(done) or 'nothing'}. The other targets are unchanged."
            )
            try:
                with self.call.step(note):
                    deliver()
                with self.call.step(note):
                    plan.commit(self)
            except ProcessLostError:
                raise
            except RuntimeError:
                # The engine's copies must follow what was written, also if that is only a part.
                plan.refresh(self)
                raise
            if target.needs_refresh:
                with self.call.step(note):
                    plan.refresh(self)
            done.append(name)


def _check_arguments(state: Any, into: Any, reader: str) -> None:
    if isinstance(state, (str, bytes, os.PathLike)):
        raise TypeError(f"`load_from_state_dict` takes a dict, not a path. Read the file first, with `{reader}`.")
    named = (
        [state[key] for key in into if key in state]
        if isinstance(state, Mapping) and isinstance(into, Mapping)
        else []
    )
    if any(kind_of(obj) for obj in [state, *named]):
        raise TypeError(
            "The first argument holds live objects, where their state should be. The order of the arguments is "
            "`load_from_state_dict(state_dict, into)`."
        )


def default_device(map_location: Any, device: torch.device, num_processes: int) -> torch.device:
    """Where tensors with no live counterpart go."""
    if map_location is None:
        return device if num_processes > 1 else CPU
    if not isinstance(map_location, str) or map_location not in ("cpu", "on_device"):
        raise TypeError(f"`map_location` must be `None`, `'cpu'` or `'on_device'`, not {map_location!r}.")
    return device if map_location == "on_device" else CPU


def _main_is_source(call: Call, given: bool) -> bool:
    main_has, others_have, some_lack, some_none = call.flags
    if main_has and not others_have:
        return call.comm.size > 1
    if others_have and some_lack:
        lacking = [rank for rank, blob in enumerate(call.comm.all_gather(bytes([given]))) if not blob[0]]
        raise ValueError(
            f"No state was passed on {name_processes(lacking)}, but on others. Pass it on the main process alone, with "
            "`None` on all others, or pass it on every process."
        )
    if some_none:
        raise TypeError("`state_dict` is `None` on the main process, which needs the state to load.")
    return False
