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
"""One engine with one model: every operation, ours and its peer's, in the same processes."""

import gc
import importlib.metadata
import inspect
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import models
import peers
import torch
from meter import Operation, Sample, in_turns
from state_dict.harness import AnonymousPeak, make_accelerator
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from accelerate import Accelerator
from accelerate.utils import is_deepspeed_available, read_state_dict, write_state_dict


_ZERO_OPTIONS = {
    # DeepSpeed's default buckets take gigabytes.
    "reduce_bucket_size": 5_000_000,
    "allgather_bucket_size": 5_000_000,
    # DeepSpeed's default, which the harness lowers. ZeRO-3 keeps smaller parameters gathered, so a load refreshes them.
    "stage3_param_persistence_threshold": 100_000,
}


def run_case(engine: str, shape: str, names: list[str], repeats: int, folder: str) -> dict[str, list[Sample]]:
    """Samples for those of the operations in `names` that the engine has."""
    case = Case(make_accelerator(engine, deepspeed={"zero_optimization": _ZERO_OPTIONS}), engine, shape, Path(folder))
    operations = dict(case.operations())
    if "get / 10" in names:
        # With an `Accelerator` of its own, so that its calls spend no time on the larger model.
        tenth = Case(Accelerator(), engine, f"{shape} / 10", Path(folder) / "tenth")
        operations |= {f"{name} / 10": operation for name, operation in tenth.operations()}
    _like_a_training_process()
    return in_turns({name: operations[name] for name in names if name in operations}, case.device, repeats)


def _like_a_training_process() -> None:
    """Undo what the tests' harness does to save time. The cost of a garbage collection follows what has been imported."""
    if is_deepspeed_available():
        importlib.import_module("deepspeed")
    gc.unfreeze()
    for name in ("metadata", "version"):
        setattr(importlib.metadata, name, inspect.unwrap(getattr(importlib.metadata, name)))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return list({id(leaf): leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}.values())


def _nbytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(tree))


class Case:
    def __init__(self, accelerator: Accelerator, engine: str, shape: str, folder: Path) -> None:
        self.accelerator, self.engine, self.folder, self.device = accelerator, engine, folder, accelerator.device
        model = models.build(shape)
        self.names = [name for name, _ in model.named_parameters()]
        self.model_bytes = _nbytes(list(model.parameters()))
        self.divides = all(parameter.numel() % accelerator.num_processes == 0 for parameter in model.parameters())
        self.model, self.optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        self.targets = {"model": self.model, "optimizer": self.optimizer}
        self.no_slots = accelerator.get_state_dict(self.optimizer)
        accelerator.backward(models.loss(shape, self.model, self.device))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state = self.get()

    def get(self, **options: Any) -> Any:
        return self.accelerator.get_state_dict(self.targets, **options)

    def load(self, state: Any) -> None:
        self.accelerator.load_from_state_dict(state, self.targets)

    def operations(self) -> Iterator[tuple[str, Operation]]:
        yield from self._gets()
        yield from self._loads()
        yield from self._files()
        yield from self._snapshots()

    def _gets(self) -> Iterator[tuple[str, Operation]]:
        peer = getattr(peers, f"get_{self.engine}", peers.get_zero)
        getting = partial(Operation, check=self._agrees, host_bytes=_nbytes(self.state))
        yield "get", getting(self.get)
        yield "peer get", getting(lambda: peer(self.model, self.optimizer))

    def _loads(self) -> Iterator[tuple[str, Operation]]:
        def on_main() -> tuple[Any]:
            # torch's setters edit the dicts that they are given.
            return (tree_map(lambda leaf: leaf, self.state),)

        def without_slots() -> tuple[Any]:
            self.accelerator.load_from_state_dict(self.no_slots, self.optimizer)
            return on_main()

        def peer(setter: Any) -> Any:
            return partial(setter, model=self.model, optimizer=self.optimizer)

        slots = 2 * self.model_bytes // self.accelerator.num_processes
        created = {"host_bytes" if self.device.type == "cpu" else "device_bytes": slots}
        yield "load", self._loading(self.load, on_main)
        yield "fresh load", self._loading(self.load, without_slots, is_timed=False, **created)
        if self.engine == "fsdp2":
            yield "peer load", self._loading(peer(peers.load_fsdp2), on_main)
        # ZeRO-3's setter raises on a size that does not divide.
        elif self.engine != "zero3" or self.divides:
            yield "peer load", self._loading(peer(peers.load_zero), on_main)
            yield "local load", self._loading(self.load, lambda: (self._everywhere,))
            yield "peer local load", self._loading(peer(peers.set_zero), lambda: (self._everywhere,))

    @cached_property
    def _everywhere(self) -> Any:
        """The state on every process. The live tensors may have been spoiled by now, so they are restored meanwhile."""
        self.load(self.state)
        state = self.get(all_processes=True)
        self._spoil()
        return state

    def _files(self) -> Iterator[tuple[str, Operation]]:
        ours, theirs = self.folder / "ours", self.folder / "theirs"
        yield "save", Operation(lambda: write_state_dict(self.get(form="sharded"), ours))
        yield "restore", (restore := self._loading(lambda: self.load(read_state_dict(ours))))
        # The pages of a mapped file are no cost, since the system takes them back at need. Leaving them out of the peak
        # takes a thread, which would disturb the time.
        yield "watched restore", Operation(restore.run, is_timed=False, host_peak=AnonymousPeak)
        yield "peer save", Operation(lambda: peers.save_state(self.accelerator, theirs))
        yield "peer restore", self._loading(lambda: self.accelerator.load_state(str(theirs)))

    def _snapshots(self) -> Iterator[tuple[str, Operation]]:
        def snapshot(out: Any) -> Any:
            return self.get(form="sharded", out=out)

        def copy_each(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
            for destination, source in pairs:
                destination.copy_(source, non_blocking=True)

        def is_current(result: Any) -> None:
            torch.testing.assert_close(_tensors(result), _tensors(self.get(form="sharded")), rtol=0, atol=0)

        yield "snapshot", Operation(snapshot, lambda: (self._out,), is_current)
        yield "peer snapshot", Operation(copy_each, lambda: (self._pairs,))

    def _host_zeros(self, like: torch.Tensor) -> torch.Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, pin_memory=self.device.type == "cuda")

    @cached_property
    def _out(self) -> Any:
        return tree_map_only(torch.Tensor, self._host_zeros, self.get(form="sharded"))

    @cached_property
    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """A destination and a source for this process's piece of each weight and slot, which are the rows of a snapshot."""
        pieces = [piece for stack in _tensors(self._out) for piece in stack]
        return [(self._host_zeros(piece), piece.to(self.device, copy=True)) for piece in pieces]

    def _loading(self, run: Any, prepare: Any = tuple, **options: Any) -> Operation:
        return Operation(run, prepare, lambda _: self._agrees(self.get()), self._spoil, **options)

    def _spoil(self) -> None:
        """Overwrite the live tensors, so that a load that does nothing fails its check."""
        self.load(tree_map_only(torch.Tensor, lambda t: torch.ones(()).expand(t.shape) if t.ndim else t, self.state))

    def _agrees(self, state: Any) -> None:
        """Raise unless `state` has the values of our first result. The peer's get makes that an independent check."""
        if not self.accelerator.is_main_process:
            return
        for name in self.names:
            assert torch.equal(state["model"][name].cpu(), self.state["model"][name]), name
            for moment in peers.MOMENTS:
                ours, theirs = (each["optimizer"]["state"][name][moment] for each in (self.state, state))
                assert torch.equal(ours, theirs.cpu()), (name, moment)
