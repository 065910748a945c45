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
Reads a folder from DeepSpeed's `save_checkpoint`, without DeepSpeed.

The fp32 master weights are the model's true values, so they take the place of the 16-bit weights. `ranks.py` opens the
files, and `zero.py` and `stage0.py` find each parameter's master and optimizer state in them, with and without ZeRO.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...format.layout import FORMAT_VERSION, HEADER, LOSS_SCALER
from ...format.stored import UnreadableEntry
from ...format.tree import find
from ...objects.names import without_wrappers
from ..hub import read_hub
from ..single import damaged, deferred, inside, reading, unreadable
from ..storage import Location
from ..training import training_state
from .ranks import STATE_FILES, RankFiles
from .stage0 import read_stage0
from .zero import Unsplittable, ZeroPartitions, frozen_weights


class Checkpoint(NamedTuple):
    """The state of one DeepSpeed engine, in the public layout."""

    model: dict[str, Any]
    optimizer: dict[str, Any] | UnreadableEntry | None
    scheduler: Any
    processes: int
    # The entry `client_state`, if the program has passed one to `save_checkpoint`.
    extras: dict[str, Any]


def read_deepspeed(folder: Location) -> Any:
    latest = folder / "latest"
    if not folder.glob(STATE_FILES):
        if not latest.is_file():
            return None
        with reading(latest):
            tag = latest.read_bytes().decode().strip()
        if not (tag and inside(latest, tag).is_dir()):
            # The `Trainer` of transformers uploads `latest` to the Hub with the weights, and not the folder.
            if (weights := read_hub(folder)) is not None:
                return weights
            raise damaged(latest, f"it names the folder {tag!r}, and it is missing.")
        folder /= tag
    model, optimizer, scheduler, processes, extras = read_checkpoint(folder)
    schedulers = [] if scheduler is None else [scheduler]
    entries = {"models": [model], "optimizers": [] if optimizer is None else [optimizer], "schedulers": schedulers}
    optional = ("schedulers", "dataloaders", "custom", "rng", "step", *extras)
    return training_state({**entries, "scaler": None, **extras}, processes, optional, True, len(schedulers))


def read_checkpoint(folder: Location) -> Checkpoint:
    """`folder` is that of one tag."""
    files = RankFiles(folder)
    saved = files.models[0]
    with reading(files.model_paths[0]):
        weights = {without_wrappers(name): value for name, value in saved["module"].items()}
        if files.is_stage3:
            # The module has an empty tensor in place of each parameter. Those are dropped, so that a parameter which
            # is in no partition is reported as missing.
            buffers = set(map(without_wrappers, saved["buffer_names"]))
            weights = {name: value for name, value in weights.items() if name in buffers or not _is_empty(value)}
            weights.update(frozen_weights(files))
        partitions = ZeroPartitions(files) if files.optimizers else None
        if partitions:
            masters, optimizer = partitions.masters(), deferred(_zero_optimizer, partitions)
        elif files.lacks_optimizer:
            why = f"Cannot read the optimizer in {folder}: its `*_optim_states.pt` files are gone, or were never written."
            masters, optimizer = {}, UnreadableEntry(why)
        else:
            masters, optimizer = read_stage0(saved["optimizer"], weights)
        if isinstance(optimizer, dict):
            wrapper = files.optimizers[0] if partitions else saved["optimizer"]
            optimizer = {**_as_in_torch(optimizer), HEADER: _header(saved, wrapper)}
        model = _model(saved, weights, masters)
        return Checkpoint(model, optimizer, saved["lr_scheduler"], files.processes, _client_state(saved))


def _zero_optimizer(partitions: ZeroPartitions) -> dict[str, Any]:
    try:
        return partitions.optimizer()
    except Unsplittable as error:
        raise unreadable(partitions.files.optimizer_paths[0], f"{error}. Only DeepSpeed can load it.") from None


def _client_state(saved: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed adds the program's entries after its own, which end in `ds_version` and at times one more."""
    keys = list(saved)[list(saved).index("ds_version") + 1 :]
    entries = {key: saved[key] for key in keys if key != "universal_checkpoint_info"}
    return {"client_state": entries} if entries else {}


def _is_empty(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == (0,)


def _model(saved: dict[str, Any], weights: dict[str, Any], masters: dict[str, Any]) -> dict[str, Any]:
    """`weights` with each master under all the names of its parameter, in the module's order."""

    def identity(name: str) -> Any:
        value = weights.get(name)
        return (value.data_ptr(), value.shape) if isinstance(value, torch.Tensor) and value.numel() else name

    by_identity = {identity(name): master for name, master in masters.items()}
    model = {**{name: by_identity.get(identity(name), value) for name, value in weights.items()}, **masters}
    for alias, name in (saved.get("shared_params") or {}).items():
        if without_wrappers(name) in model:
            model.setdefault(without_wrappers(alias), model[without_wrappers(name)])
    return {name: model[name] for name in [*map(without_wrappers, saved["module"]), *model] if name in model}


def _as_in_torch(optimizer: dict[str, Any]) -> dict[str, Any]:
    """
    `optimizer` with step counts as torch has them: a tensor for each parameter. DeepSpeed's optimizers use integers, and
    its fused ones may count on only one parameter of a group and leave 0 on the others.
    """
    state, groups = dict(optimizer["state"]), []
    for group in optimizer["param_groups"]:
        steps = {key: step for key in group["params"] if type(step := find(state, (key, "step"))) is int}
        most = max(steps.values(), default=0)
        for key, step in steps.items():
            state[key] = {**state[key], "step": torch.tensor(step or most, dtype=torch.float32, device="cpu")}
        groups.append({key: value for key, value in group.items() if key != "step" or value != 0})
    return {**optimizer, "state": state, "param_groups": groups}


def _header(saved: dict[str, Any], wrapper: dict[str, Any]) -> dict[str, Any]:
    """
    The engine's counters and loss scale, as a get puts them in the optimizer's header. `wrapper` is the state of the
    class that DeepSpeed wraps the optimizer in.
    """
    counters = {name: int(saved[name]) for name in ("global_steps", "global_samples", "skipped_steps")}
    # DeepSpeed does not save `micro_steps`, and its own load leaves it at 0 as well.
    extras: dict[str, Any] = {**counters, "micro_steps": 0, "overflow": bool(wrapper.get("overflow"))}
    if wrapper.get("dynamic_loss_scale"):
        # At stage 0 the scaler's fields are the wrapper's own, and earlier releases have no hysteresis among them.
        fields = vars(wrapper["loss_scaler"]) if "loss_scaler" in wrapper else wrapper
        extras["loss_scaler"] = {name: kind(fields.get(name, 1)) for name, kind in LOSS_SCALER.items()}
    if saved["lr_scheduler"] is not None and (kind := find(saved, ("ds_config", "scheduler", "type"))):
        extras["lr_scheduler"] = {"class": kind, "state": saved["lr_scheduler"]}
    return {"version": FORMAT_VERSION, "deepspeed": extras}
