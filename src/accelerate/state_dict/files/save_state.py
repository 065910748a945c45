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
Reads a folder from `Accelerator.save_state`, into the layout of `get_state_dict()`.

Such a folder has no index. Each object has a numbered file or folder, whose name and format depend on the engine, so this
module finds the objects by those names and checks that none is missing.
"""

from __future__ import annotations

import fnmatch
import re
from typing import Any

import numpy as np
import torch

from ...utils.other import TORCH_SAFE_GLOBALS
from ..format.layout import process_key
from ..format.tree import find, rebuild
from .dcp import METADATA, read_dcp
from .deepspeed import Checkpoint, read_checkpoint
from .hub import read_hub, read_weights
from .single import damaged, read_file, reading, require_file, unreadable
from .storage import Location
from .training import training_state


# Names that only `save_state` uses, among the formats that can be read.
_SIGNS = ("random_states_*.pkl", "optimizer.bin", "scheduler.bin", "optimizer_0*", "pytorch_model_fsdp*")
# The random states have NumPy arrays. The function that unpickles an array has another name since NumPy 2.
NUMPY_GLOBALS = [
    *TORCH_SAFE_GLOBALS,
    *((np.empty(0).__reduce__()[0], f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
]
_DEVICE_SEED = re.compile(r"torch_(\w+)_manual_seed")


def read_save_state(folder: Location) -> Any:
    names = folder.names()
    if not any(fnmatch.filter(names, pattern) for pattern in _SIGNS):
        return None
    for path in folder.glob("*_rank*.bin"):
        raise unreadable(path, "it is one process's own slices, with no word of where they lie. Use `load_state`.")

    engines = [read_checkpoint(path) for path in _numbered(folder, "pytorch_model{}/")]
    optimizers = _either(folder, "optimizer{}.bin", "optimizer_{}/", "optimizer")
    models = _either(folder, "pytorch_model_fsdp{}.bin", "pytorch_model_fsdp_{}/", "model")
    # `save_state` removes nothing, so a folder that two engines have used has the files of both.
    if engines and (optimizers or models):
        raise _mixed(folder, "DeepSpeed's pytorch_model", "optimizer.bin or FSDP's files")
    if models and any(type(key) is int for key in find(optimizers, (0, "param_groups", 0, "params")) or ()):
        raise _mixed(folder, "pytorch_model_fsdp", "optimizer.bin")

    own_schedulers = [engine.scheduler for engine in engines if engine.scheduler is not None]
    entries = {
        "models": [engine.model for engine in engines] or models or _plain_models(folder),
        "optimizers": [engine.optimizer for engine in engines if engine.optimizer] or optimizers,
        "schedulers": own_schedulers + list(map(_read, _numbered(folder, "scheduler{}.bin"))),
        "custom": list(map(_read, _numbered(folder, "custom_checkpoint_{}.pkl"))),
        "scaler": _read(folder / "scaler.pt") if (folder / "scaler.pt").exists() else None,
    }
    processes, generators = _random_states(folder, engines)
    optional = ["dataloaders", *["schedulers"] * bool(own_schedulers)]
    return training_state({**entries, **generators}, processes, optional, bool(engines), len(own_schedulers))


def _read(path: Location) -> Any:
    return read_file(path, allowed=NUMPY_GLOBALS)


def _mixed(folder: Location, one: str, other: str) -> ValueError:
    return damaged(folder, f"it has {one} and {other}, so it is mixed from different saves. Remove the older one.")


def _numbered(folder: Location, pattern: str) -> list[Location]:
    """
    The path for each object of one kind. `_{}` in `pattern` is its number, and a bare `{}` is the same except that the
    first object has none. A pattern that ends in `/` is for folders.
    """
    before, _, after = pattern.rstrip("/").partition("{}")

    def name(i: int) -> str:
        return f"{before}{i}{after}" if before.endswith("_") else f"{before}{f'_{i}' if i else ''}{after}"

    names = {path.name for path in folder.glob(f"{before}*{after}") if path.is_dir() == pattern.endswith("/")}
    numbers = {int(re.sub(r"\D", "", each) or 0) for each in names}
    count = 1 + max((i for i in numbers if name(i) in names), default=-1)
    for i in range(count):
        if name(i) not in names:
            raise damaged(folder / name(i), f"it is missing, although {name(count - 1)} is there.")
    return [folder / name(i) for i in range(count)]


def _either(folder: Location, full: str, sharded: str, key: str) -> list[Any]:
    """The states that are either in files named like `full`, or under `key` in folders named like `sharded`."""
    files, folders = _numbered(folder, full), _numbered(folder, sharded)
    if files and folders:
        raise _mixed(folder, files[0].name, folders[0].name)
    states = list(map(_read, files))
    for path in folders:
        require_file(path / METADATA)
        with reading(path):
            states.append(read_dcp(path)[key])
    return states


def _plain_models(folder: Location) -> list[Any]:
    """A hook may have saved a model with `save_pretrained` instead, in one file or in several."""
    if paths := _numbered(folder, "model{}.safetensors") or _numbered(folder, "pytorch_model{}.bin"):
        return list(map(read_weights, paths))
    return [] if (weights := read_hub(folder)) is None else [weights]


def _random_states(folder: Location, engines: list[Checkpoint]) -> tuple[int, dict[str, Any]]:
    """The number of processes, and the entries `rng` and `step`."""
    known = [engine.processes for engine in engines]
    sharded = len((folder / "pytorch_model_fsdp_0").glob("__*_0.distcp"))
    listed = len(_numbered(folder, "random_states_{}.pkl"))
    if not listed:
        # The `Trainer` of transformers writes FSDP's files as `save_state` does, but no random states.
        return max([*known, sharded, 1]), {}
    count = max(known) if known else max(listed, sharded)
    rng: dict[str, Any] = {"num_processes": count}
    steps = []
    for rank in range(count):
        path = folder / f"random_states_{rank}.pkl"
        with reading(path):
            saved = _read(path)
            rng[process_key(rank)] = generators_of(saved, rank, count)
            # Earlier releases do not save the accumulation counter.
            steps.append(saved.get("step", 0))
        if steps[-1] != steps[0]:
            raise _mixed(folder, f"random_states_0.pkl of batch {steps[0]}", f"{path.name} of batch {steps[-1]}")
    return count, {"rng": rng, "step": steps[0]}


def generators_of(saved: dict[str, Any], rank: int, count: int) -> dict[str, Any]:
    """The contents of one `random_states_<rank>.pkl`, as that process's entry in the state of `RNGState`."""
    numpy = saved["numpy_random_seed"]
    if isinstance(numpy, tuple):
        name, key, position, has_gauss, gauss = numpy
        numpy = {"bit_generator": name, "state": {"key": key, "pos": position}, "has_gauss": has_gauss, "gauss": gauss}
    device_type, devices = "cpu", []
    if "xm_seed" in saved:
        device_type, devices = "xla", [torch.tensor([*divmod(saved["xm_seed"], 1 << 32), 0], device="cpu")]
    for key, states in saved.items():
        if match := _DEVICE_SEED.fullmatch(key):
            device_type, devices = match[1], list(states) if isinstance(states, list) else [states]
    if count > 1 and devices:
        # A list has the generator of every device on the process's machine.
        devices = [devices[rank % len(devices)]]
    return {
        "python": saved["random_state"],
        "numpy": rebuild(numpy, lambda value, _: value.tolist()),
        "torch": saved["torch_manual_seed"],
        "device_type": device_type,
        "devices": devices,
    }
