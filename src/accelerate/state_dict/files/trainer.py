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
Reads a `checkpoint-<step>` folder from the `Trainer` of transformers, into the layout of `get_state_dict()`.

`Trainer` leaves the model and the optimizer to the engine, so the other readers open those. Beside them it writes the
scheduler, the scaler, the generators and its own counters. The state has two entries that a get does not:

    "trainer"    what `trainer_state.json` has, such as `global_step`
    "adapters"   if a PEFT model has several adapters: by name, those that are not the one in `"models"`
"""

from __future__ import annotations

import json
from typing import Any

from ..format.layout import HEADER, process_key
from ..format.placements import header_of, with_header
from ..format.stored import ADAPTER, UnreadableEntry
from .deepspeed import read_deepspeed
from .hub import read_hub
from .save_state import generators_of, read_save_state
from .single import damaged, deferred, read_file, reading
from .storage import Location
from .training import training_state


_COUNTERS = "trainer_state.json"
GENERATORS = "rng_state*.pth"
# For each engine, the name that shows that it has written its optimizer into the folder.
_SIGNS = {
    "plain": "optimizer.pt",
    "fsdp": "optimizer.bin",
    "sharded fsdp": "optimizer_0",
    "deepspeed": "global_step*",
}


def read_trainer(folder: Location, with_generators: bool = True) -> Any:
    """The generators have a file for each process, which a caller that does not need them can leave unopened."""
    signs = {engine: paths[0].name for engine, pattern in _SIGNS.items() if (paths := folder.glob(pattern))}
    # A finished model often has the counters beside it, and is only weights. So is a save with `save_only_model`.
    # `save_state` is the only one to write `random_states`, and a script that calls it may also write such counters.
    if not (signs and (folder / _COUNTERS).is_file()) or folder.glob("random_states_*.pkl"):
        return None
    if len(signs) > 1:
        raise damaged(
            folder,
            f"it has {' and '.join(signs.values())}, so different engines have saved into it. Remove the older one's "
            "files.",
        )
    (engine,) = signs

    adapters = _adapters(folder)
    saved = _saved_by_engine(folder, engine, has_adapters=bool(adapters))
    if engine == "deepspeed":
        weights, *others = _with_masters(adapters, saved["models"][0])
    else:
        # A subclass of `Trainer` may have saved the weights in a way of its own.
        absent = UnreadableEntry(f"Cannot read {folder}: it has an optimizer, but the model's weights are missing.")
        weights, *others = adapters or saved["models"] or [absent]

    scheduler, scaler = folder / "scheduler.pt", folder / "scaler.pt"
    entries = {
        "models": [weights],
        "optimizers": saved["optimizers"],
        # There is no file for a scheduler that DeepSpeed steps.
        "schedulers": [deferred(read_file, scheduler)] if scheduler.exists() else saved.get("schedulers", []),
        "scaler": read_file(scaler) if scaler.exists() else None,
        "trainer": _counters(folder / _COUNTERS),
    }
    if others:
        entries["adapters"] = {header_of(adapter)[ADAPTER]: adapter for adapter in others}
    rng = _generators(folder) if with_generators else {}
    if rng:
        entries["rng"] = rng
    processes = saved[HEADER]["num_processes"] if engine == "deepspeed" else rng.get("num_processes", 1)
    optional = ["dataloaders", "custom", "rng", "step", "trainer", "adapters"]
    if saved.get("schedulers"):
        optional.append("schedulers")
    # `Trainer` does not prepare its scheduler, which therefore ticks once a step, like one that DeepSpeed owns.
    return training_state(entries, processes, optional, engine == "deepspeed", len(entries["schedulers"]))


def _saved_by_engine(folder: Location, engine: str, has_adapters: bool) -> dict[str, Any]:
    if engine == "plain":
        weights = None if has_adapters else read_hub(folder)
        saved = {
            "models": [] if weights is None else [weights],
            "optimizers": [deferred(read_file, folder / "optimizer.pt")],
        }
    else:
        saved = read_deepspeed(folder) if engine == "deepspeed" else read_save_state(folder)
    if saved is None or "models" not in saved:
        raise damaged(folder / "latest", "it is missing, or does not name the folder that DeepSpeed has written.")
    return saved


def _adapters(folder: Location) -> list[Any]:
    """PEFT writes the adapter named "default" into `folder`, and each other one into a folder with its name."""
    if folder.glob("model.safetensors*") or folder.glob("pytorch_model.bin*"):
        # The whole model has been saved, so an adapter in a folder beside it is a callback's copy.
        return []
    places = [folder, *(folder / name for name in folder.names() if (folder / name).is_dir())]
    found = {place: read_hub(place) for place in places if place.glob("adapter_model.*")}
    if list(found) == [folder]:
        return [found[folder]]
    return [
        with_header(weights, {ADAPTER: "default" if place == folder else place.name})
        for place, weights in found.items()
    ]


def _with_masters(adapters: list[Any], masters: Any) -> list[Any]:
    """
    DeepSpeed's `masters` in place of the trained adapters, of which PEFT's files have only rounded copies. The frozen
    adapters follow, since DeepSpeed leaves those out. Under ZeRO-3 their files are empty too.
    """
    parts = {part for name in masters for part in name.split(".")}
    trained, frozen = [], []
    for adapter in adapters:
        name = header_of(adapter).get(ADAPTER)
        if name is None or name in parts:
            trained.append(adapter)
        elif adapter:
            frozen.append(adapter)
    return [with_header(masters, header_of(trained[0]) if trained else {}), *frozen]


def _counters(path: Location) -> dict[str, Any]:
    with reading(path):
        counters = json.loads(path.read_bytes())
        if not isinstance(counters, dict) or type(counters.get("global_step")) is not int:
            raise ValueError("It is damaged, and has no `global_step`.")
    return counters


def generator_files(processes: int) -> list[str]:
    return ["rng_state.pth"] if processes == 1 else [f"rng_state_{rank}.pth" for rank in range(processes)]


def _generators(folder: Location) -> dict[str, Any]:
    """The entry `rng`, or `{}` if some of its files are absent, as when each machine has saved to its own disk."""
    names = {path.name for path in folder.glob(GENERATORS)}
    if not names or names != set(generator_files(len(names))):
        return {}
    rng: dict[str, Any] = {"num_processes": len(names)}
    for rank, name in enumerate(generator_files(len(names))):
        with reading(folder / name):
            saved = read_file(folder / name)
            # These are the same values that `save_state` writes, under other keys.
            keys = {
                "python": "random_state",
                "numpy": "numpy_random_seed",
                "cpu": "torch_manual_seed",
                "xla": "xm_seed",
            }
            renamed = {keys.get(key, f"torch_{key}_manual_seed"): value for key, value in saved.items()}
            rng[process_key(rank)] = generators_of(renamed, rank, len(names))
    return rng
