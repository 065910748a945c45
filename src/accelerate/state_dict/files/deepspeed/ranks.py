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
"""The files of one DeepSpeed checkpoint: whether all are there, and whether they are of one save."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ...format.tree import find
from ..pickles import ENUM_MEMBER, Stub
from ..single import damaged, read_file, reading, require_file, unreadable
from ..storage import Location
from ..training import steps_in


_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
ALLOWED = [(Stub, name) for name in (*_CLASSES, ENUM_MEMBER)]
# Not the `._` file that macOS puts beside each one on other systems' disks.
STATE_FILES = "[!.]*_states.pt"
# Pipeline stages, tensor-parallel slices and experts have files with other names.
_DATA_PARALLEL = re.compile(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_00_(model|optim)_states\.pt")
_SPLIT = "is from a model that was split into stages, slices or experts"


class RankFiles:
    def __init__(self, folder: Location) -> None:
        names = [path.name for path in folder.glob(STATE_FILES)]
        for name in names:
            if not _DATA_PARALLEL.fullmatch(name):
                raise _unsupported(folder / name, _SPLIT)
        if (folder / "offloaded_tensors").exists():
            raise _unsupported(folder / "offloaded_tensors", "has state that was offloaded to NVMe")
        whole = folder / "mp_rank_00_model_states.pt"
        self.is_stage3 = any(name.startswith("zero") and "model" in name for name in names)
        if self.is_stage3 and whole.exists():
            raise mixed(whole, folder / "zero_pp_rank_0_mp_rank_00_model_states.pt", "are of different ZeRO stages")
        self.model_paths = [folder / f"zero_pp_rank_0_{whole.name}" if self.is_stage3 else whole]
        self.models = [_open(self.model_paths[0])]
        first = self.models[0]
        with reading(self.model_paths[0]):
            # At stage 3, AutoEP's experts have no files of their own.
            if first["mp_world_size"] > 1 or first.get("ds_autoep_layers"):
                raise _unsupported(self.model_paths[0], _SPLIT)
            self.processes: int = first["dp_world_size"]
        if self.is_stage3:
            self.model_paths = [folder / f"zero_pp_rank_{rank}_{whole.name}" for rank in range(self.processes)]
            for path in self.model_paths:
                require_file(path)
            # The other processes' model files add only their pieces of frozen parameters. If there are none, one more
            # file is opened, to compare the step counts.
            self.models += map(_open, self.model_paths[1 : None if first.get("frozen_param_shapes") else 2])
        _compare(self.model_paths, [model.get("global_steps") for model in self.models], "steps")

        self.optimizer_paths: list[Location] = []
        # For each process: the state of the class that DeepSpeed wraps the optimizer in.
        self.optimizers: list[dict[str, Any]] = []
        # Below stage 3 the weights do not need these files. People delete them to save room, and releases such as 0.18.4
        # write none at stage 0 in bf16.
        self.lacks_optimizer = bool(first.get("param_shapes")) and names == [whole.name]
        if first.get("param_shapes") and not self.lacks_optimizer:
            self._open_optimizers(folder, names)

    def _open_optimizers(self, folder: Location, names: Sequence[str]) -> None:
        kinds = {name.partition("zero")[0]: folder / name for name in names if "optim" in name}
        if len(kinds) > 1:
            raise mixed(kinds["bf16_"], kinds[""], "are of different precisions")
        prefix = "bf16_" if "bf16_" in kinds else ""
        for rank in range(self.processes):
            self.optimizer_paths.append(path := folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
            with reading(path):
                self.optimizers.append(wrapper := _open(path)["optimizer_state_dict"])
                counts = wrapper["partition_count"]
                if set(counts if isinstance(counts, list) else [counts]) != {self.processes}:
                    raise mixed(path, self.model_paths[0], "are for different numbers of processes")
        states = list(map(inner_state, self.optimizers))
        _compare(self.optimizer_paths, list(map(steps_in, states)), "steps")
        _compare(self.optimizer_paths, [find(state, ("param_groups", 0, "lr")) for state in states], "learning rates")


def inner_state(wrapper: dict[str, Any]) -> Any:
    """The `state_dict` of the torch optimizer in a wrapper's."""
    return wrapper.get("base_optimizer_state", wrapper.get("optimizer_state_dict"))


def mixed(path: Location, other: Location, how: str) -> ValueError:
    return damaged(path, f"it and {other.name} {how}, so the folder is mixed from different saves.")


def _unsupported(path: Location, what: str) -> ValueError:
    return unreadable(path, f"it {what}. Only DeepSpeed's own `load_checkpoint` can load it.")


def _open(path: Location) -> dict[str, Any]:
    saved = read_file(path, allowed=ALLOWED)
    version = find(saved, ("ds_version",))
    # A release may change the layout at any time, which is why the readers also check that every size adds up.
    if not str(version).startswith("0."):
        raise unreadable(path, f"it is from DeepSpeed version {version}, and only the files of 0.x are known.")
    return saved


def _compare(paths: Sequence[Location], values: Sequence[Any], what: str) -> None:
    for path, value in zip(paths, values):
        if value != values[0]:
            raise mixed(path, paths[0], f"have different {what}, {value} and {values[0]}")
