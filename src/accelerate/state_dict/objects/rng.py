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
"""Random generators: the global ones, and a `torch.Generator`."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...data_loader_state.generators import derive_seed, fresh_states, global_generators, set_states
from ...utils.random import set_seed
from ..api import RNGState
from ..errors import StateMismatchError
from ..format.layout import at, process_key
from ..format.tree import rebuild
from ..geometry.shard import CPU
from .base import CallPlan, LoadPlan, PerProcessTarget, Section
from .context import GetContext, LoadContext


class _RandomTarget(PerProcessTarget):
    """Generator state belongs to one process. Where it cannot be carried over, the generators are seeded afresh.

    Left as the script has seeded them, they would repeat the dropout masks with which the saved run began.
    """

    # These load last, since loading the other targets may draw random numbers.
    load_order = 5
    needs_values = True

    def try_out(self, entry: Any, ctx: LoadContext) -> Callable[[], object]:
        """Load `entry` into spare generators, and return what loads it into the real ones."""
        raise NotImplementedError

    def reseed(self, salt: int, ctx: LoadContext) -> Callable[[], object]:
        """Return what gives the generators new states. `salt` stands for the checkpoint."""
        raise NotImplementedError

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        count = self.saved_count(section)
        entry = self.saved_entry(section, ctx.rank) if count == ctx.size else None
        try:
            if count != ctx.size:
                self.skip((), f"It was saved on {count} processes, and there are {ctx.size} now.", ctx)
                return CallPlan(self.reseed(derive_seed(section.state.get(process_key(0))), ctx))
            return CallPlan(self.try_out(entry, ctx))
        except (TypeError, ValueError, LookupError, RuntimeError, OverflowError, AttributeError) as error:
            path = (*self.path, process_key(ctx.rank))
            raise StateMismatchError(
                at(path, f"is not valid {self.kind} state ({type(error).__name__}: {error}).")
            ) from error

    def skip(self, part: tuple[str, ...], why: str, ctx: LoadContext) -> None:
        ctx.skip((*self.path, *part), f"The {self.kind} state was skipped, so random draws are seeded afresh. {why}")


class RNGTarget(_RandomTarget):
    kind = "RNG"
    types = RNGState
    passed_as = "`RNGState()`"

    def entry(self, ctx: GetContext) -> Any:
        entry = {
            "python": random.getstate(),
            # As lists, because the arrays are of unsigned types that not every file format has.
            "numpy": rebuild(np.random.get_state(legacy=False), lambda value, _: value.tolist()),
            "torch": torch.get_rng_state(),
            "device_type": ctx.accelerator.device.type,
            "devices": ctx.runtime.rng_states(),
        }
        return ctx.describe(entry, self.path, convert_numpy=True).state

    def try_out(self, entry: Any, ctx: LoadContext) -> Callable[[], None]:
        version, words, gauss = entry["python"]
        python = (version, tuple(words), gauss)
        spare = random.Random()
        spare.setstate(python)
        spare.gauss(0, 1)
        copy.deepcopy(np.random.mtrand._rand).set_state(entry["numpy"])
        # NumPy takes any position, and would then read outside its table.
        table = entry["numpy"]["state"]
        if "pos" in table and not 0 <= table["pos"] <= len(table["key"]):
            raise ValueError(f"NumPy's position is {table['pos']}")
        torch.Generator(CPU).set_state(entry["torch"])
        devices, seed = list(entry["devices"]), None
        if entry["device_type"] != ctx.accelerator.device.type:
            devices, seed = [], _device_seed(derive_seed(entry), ctx)
            self.skip(("devices",), f"It is for {entry['device_type']}, not {ctx.accelerator.device.type}.", ctx)
        ctx.runtime.check_rng_states(devices)

        def restore() -> None:
            if seed is not None:
                set_seed(seed)
            random.setstate(python)
            np.random.set_state(entry["numpy"])
            torch.set_rng_state(entry["torch"])
            ctx.runtime.set_rng_states(devices)

        return restore

    def reseed(self, salt: int, ctx: LoadContext) -> Callable[[], None]:
        seed, states = _device_seed(salt, ctx), fresh_states(global_generators(CPU), salt)

        def restore() -> None:
            set_seed(seed)
            set_states(global_generators(CPU), states)

        return restore


def _device_seed(salt: int, ctx: LoadContext) -> int:
    """A seed for `set_seed`, which reaches every kind of device. It follows the rule of `fresh_states`."""
    return derive_seed(salt, ctx.runtime.rng_states()) % 2**32


class GeneratorTarget(_RandomTarget):
    kind = "generator"
    types = torch.Generator
    passed_as = "a `torch.Generator`"

    def entry(self, ctx: GetContext) -> Any:
        return ctx.describe({"device_type": self.obj.device.type, "state": self.obj.get_state()}, self.path).state

    def try_out(self, entry: Any, ctx: LoadContext) -> Callable[[], object]:
        if entry["device_type"] != self.obj.device.type:
            self.skip((), f"It is for {entry['device_type']}, not {self.obj.device.type}.", ctx)
            return self.reseed(derive_seed(entry), ctx)
        torch.Generator(self.obj.device).set_state(entry["state"])
        return lambda: self.obj.set_state(entry["state"])

    def reseed(self, salt: int, ctx: LoadContext) -> Callable[[], object]:
        seed = derive_seed(salt, self.obj.get_state())
        return lambda: self.obj.manual_seed(seed)
