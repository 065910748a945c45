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

import torch

from ..format.layout import process_key
from ..format.placements import with_header
from ..format.stored import LATER_NODE, LIBRARY, PEFT, UnreadableEntry
from ..format.tree import find, rebuild
from .dcp import METADATA, read_dcp
from .deepspeed import Checkpoint, read_checkpoint
from .fsdp_adapter import read_fsdp_ranks
from .hub import read_config, read_hub, read_subfolders, read_weights
from .single import damaged, deferred, read_file, reading, require_file
from .storage import Location
from .training import training_state


# Names that only `save_state` uses, among the formats that can be read.
_SIGNS = ("random_states_*.pkl", "optimizer.bin", "scheduler.bin", "optimizer_0*", "pytorch_model_fsdp*")
_RANDOM_STATES = re.compile(r"random_states_(\d+)\.pkl")
_DEVICE_SEED = re.compile(r"torch_(\w+)_manual_seed")


def read_save_state(folder: Location) -> Any:
    names = folder.names()
    if not any(fnmatch.filter(names, pattern) for pattern in _SIGNS):
        return None

    engines = [read_checkpoint(path) for path in _numbered(folder, "pytorch_model{}/")]
    optimizers = _either(folder, "optimizer{}.bin", "optimizer_{}/", "optimizer")
    models = _fsdp_models(folder)
    # `save_state` removes nothing, so a folder that two engines have used has the files of both.
    if engines and (optimizers or models):
        raise _mixed(folder, "DeepSpeed's pytorch_model", "optimizer.bin or FSDP's files")
    if models and any(type(key) is int for key in find(optimizers, (0, "param_groups", 0, "params")) or ()):
        raise _mixed(folder, "pytorch_model_fsdp", "optimizer.bin")

    models = [engine.model for engine in engines] or models or _plain_models(folder)
    own_schedulers = [engine.scheduler for engine in engines if engine.scheduler is not None]
    of_hooks, beside_models = _folders_of_hooks(folder, models)
    entries = {
        **of_hooks,
        "optimizers": [engine.optimizer for engine in engines if engine.optimizer is not None] or optimizers,
        "schedulers": own_schedulers + list(map(_read, _numbered(folder, "scheduler{}.bin"))),
        "custom": list(map(_read, _numbered(folder, "custom_checkpoint_{}.pkl"))),
        "scaler": _read(folder / "scaler.pt") if (folder / "scaler.pt").exists() else None,
    }
    processes, generators = _random_states(folder, engines)
    extras = engines[0].extras if engines else {}
    optional = ["dataloaders", *extras, *beside_models, *(["schedulers"] if own_schedulers else [])]
    state = training_state(
        {**entries, **generators, **extras}, processes, optional, bool(engines), len(own_schedulers)
    )
    is_later_node = bool(generators) and process_key(0) not in generators["rng"]
    return with_header(state, {LATER_NODE: True}) if is_later_node else state


def _read(path: Location) -> Any:
    return deferred(read_file, path)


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
    numbers = {int(re.sub(r"\D", "", each.removesuffix(after)) or 0) for each in names}
    count = 1 + max((i for i in numbers if name(i) in names), default=-1)
    for i in range(count):
        if name(i) not in names:
            raise damaged(folder / name(i), f"it is missing, although {name(count - 1)} is there.")
    return [folder / name(i) for i in range(count)]


def _either(folder: Location, full: str, sharded: str, key: str) -> list[Any]:
    """
    The states that are in files named like `full`, or under `key` in folders named like `sharded`, or in each process's
    file whose name begins like such a folder's.
    """
    files, folders = _numbered(folder, full), _numbered(folder, sharded)
    by_rank = _numbered(folder, sharded.replace("/", "_rank0.bin"))
    if len(kinds := [paths[0].name for paths in (files, folders, by_rank) if paths]) > 1:
        raise _mixed(folder, kinds[0], kinds[1])
    return [
        *map(_read, files),
        *(deferred(_read_dcp_entry, path, key) for path in folders),
        *(deferred(read_fsdp_ranks, path) for path in by_rank),
    ]


def _read_dcp_entry(folder: Location, key: str) -> Any:
    require_file(folder / METADATA)
    with reading(folder):
        return read_dcp(folder)[key]


def _fsdp_models(folder: Location) -> list[Any]:
    if (local := folder / "pytorch_model_fsdp_rank0.bin").exists():
        why = "`LOCAL_STATE_DICT` saves flat buffers, and not which parameters they hold. Use `load_state`."
        return [UnreadableEntry(f"Cannot read {local}: {why}")]
    models = _either(folder, "pytorch_model_fsdp{}.bin", "pytorch_model_fsdp_{}/", "model")
    return [with_header(weights, {LIBRARY: PEFT}) if _is_of_peft(weights) else weights for weights in models]


def _is_of_peft(weights: Any) -> bool:
    """Only the keys show that `save_fsdp_model(adapter_only=True)` may have saved an adapter under PEFT's names."""
    return isinstance(weights, dict) and all(str(key).startswith(("base_model.", "prompt_")) for key in weights)


def _folders_of_hooks(folder: Location, models: list[Any]) -> tuple[dict[str, Any], list[str]]:
    """
    The entry `models`, and one for each other folder of weights, so that no load passes over it in silence. If `models`
    is empty, a hook has saved each model into a folder, as the scripts of diffusers do. Otherwise such a folder may be
    only an export, and is listed in the second result, which a load may skip.
    """
    found = read_subfolders(folder)
    # diffusers' `EMAModel` saves a whole model, and adds its own counters to the config.
    names = [name for name in found if "optimization_step" not in read_config(folder / name / "config.json")]
    if models:
        return {**found, "models": models}, [name for name in names if name != "models"]
    if len(names) <= 1:
        models = [found.pop(name) for name in names]
        return {**found, "models": models}, []
    pops = ", ".join(f"state.pop({name!r})" for name in names)
    why = (
        f"Cannot read {folder}: a hook has saved its models into folders, and no file says in which order they were "
        f"prepared. Set `state['models'] = [{pops}]`, in the order of your call of `prepare`."
    )
    return {**found, "models": UnreadableEntry(why)}, []


def _plain_models(folder: Location) -> list[Any]:
    """A hook may have saved a model with `save_pretrained` instead, in one file or in several."""
    if paths := _numbered(folder, "model{}.safetensors") or _numbered(folder, "pytorch_model{}.bin"):
        return [deferred(read_weights, path) for path in paths]
    return [] if (weights := deferred(read_hub, folder)) is None else [weights]


def _random_states(folder: Location, engines: list[Checkpoint]) -> tuple[int, dict[str, Any]]:
    """The number of processes, and the entries `rng` and `step`."""
    known = [engine.processes for engine in engines]
    sharded = len((folder / "pytorch_model_fsdp_0").glob("__*_0.distcp"))
    ranks = sorted(int(match[1]) for match in map(_RANDOM_STATES.fullmatch, folder.names()) if match)
    if not ranks:
        # The `Trainer` of transformers writes FSDP's files as `save_state` does, but no random states.
        return max([*known, sharded, 1]), {}
    count = max(known) if known else max(ranks[-1] + 1, sharded)
    # With `save_on_each_node`, a node's folder has the files of only its own processes. All nodes have equally many.
    first = ranks[0] if ranks[0] % len(ranks) == 0 and not (known or sharded) else 0
    rng: dict[str, Any] = {"num_processes": count}
    steps = []
    for rank in range(first, count):
        path = folder / f"random_states_{rank}.pkl"
        with reading(path):
            saved = read_file(path)
            rng[process_key(rank)] = generators_of(saved, rank, count)
            # Earlier releases do not save the accumulation counter.
            steps.append(saved.get("step", 0))
        if steps[-1] != steps[0]:
            raise _mixed(folder, f"random_states_{first}.pkl of batch {steps[0]}", f"{path.name} of batch {steps[-1]}")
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
