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
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import models
import peers
import torch
from meter import Operation, Sample, measure
from safetensors.torch import load_file
from state_dict.harness import make_accelerator
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from accelerate.state_dict.files import blocks
from accelerate.utils import read_state_dict, write_state_dict


_ZERO_BUCKETS = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 5_000_000)
_ZERO_OPTIONS = {**_ZERO_BUCKETS, "stage3_gather_16bit_weights_on_model_save": True}
_FILE_SIZE = "20MB"


def run_case(engine: str, shape: str, repeats: Mapping[str, int], folder: str) -> dict[str, list[Sample]]:
    """Samples for those of the operations in `repeats` that the engine has."""
    case = Case(engine, shape, Path(folder))
    operations = {name: operation for name, operation in case.operations() if name in repeats}
    samples: dict[str, list[Sample]] = {name: [] for name in operations}
    # The harness freezes all that it has imported. In a training process, the collector has to walk those objects too.
    gc.unfreeze()
    # In turns, so that a disturbance hits all alike. The first turn warms up and checks the values.
    for turn in range(max(repeats.values()) + 1):
        for name, operation in operations.items():
            if turn <= repeats[name]:
                samples[name].append(measure(operation, case.device, check=turn == 0))
    return {name: taken[1:] or taken for name, taken in samples.items()}


def _tensors(tree: Any) -> list[torch.Tensor]:
    return list({id(leaf): leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}.values())


def _nbytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(tree))


class Case:
    def __init__(self, engine: str, shape: str, folder: Path) -> None:
        self.engine, self.folder = engine, folder
        self.accelerator = accelerator = make_accelerator(engine, deepspeed={"zero_optimization": _ZERO_OPTIONS})
        self.device = accelerator.device
        model = models.build(shape)
        self.names = [name for name, _ in model.named_parameters()]
        self.total_bytes = 3 * _nbytes(list(model.parameters()))
        self.divides = all(parameter.numel() % accelerator.num_processes == 0 for parameter in model.parameters())
        self.model, self.optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        self.targets = {"model": self.model, "optimizer": self.optimizer}
        self.no_slots = accelerator.get_state_dict(self.optimizer)
        accelerator.backward(models.loss(shape, self.model, self.device))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state = self.get()

    @cached_property
    def sharded(self) -> Any:
        return self.get(form="sharded")

    def scramble(self) -> tuple[()]:
        """Overwrite the live tensors, so that a load that does nothing fails its check."""
        self.load(tree_map_only(torch.Tensor, lambda t: torch.ones(()).expand(t.shape) if t.ndim else t, self.state))
        return ()

    def get(self, **options: Any) -> Any:
        return self.accelerator.get_state_dict(self.targets, **options)

    def load(self, state: Any) -> None:
        self.accelerator.load_from_state_dict(state, self.targets)

    def operations(self) -> Iterator[tuple[str, Operation]]:
        yield from self._whole_tensors()
        yield from self._files()
        yield from self._bare_copies()
        if self.engine in ("fsdp2", "zero3"):
            yield from self._streams()
        if self.engine.startswith("zero"):
            yield from self._deepspeed_files()

    def _whole_tensors(self) -> Iterator[tuple[str, Operation]]:
        is_zero, pair = self.engine.startswith("zero"), (self.model, self.optimizer)
        result = _nbytes(self.state)
        peer_get = peers.get_zero if is_zero else getattr(peers, f"get_{self.engine}")
        yield "get", Operation(self.get, check=self._agrees, host_bytes=result)
        yield "peer get", Operation(lambda: peer_get(*pair), check=self._agrees, host_bytes=result)

        def source() -> tuple[Any]:
            # DeepSpeed's setters need the state on every process, so there ours gets it on every process too.
            everywhere = self.get(all_processes=True) if is_zero else {}
            self.scramble()
            # torch's setters edit the dicts that they are given.
            return (tree_map(lambda leaf: leaf, self.state or everywhere),)

        def without_slots() -> tuple[Any]:
            self.accelerator.load_from_state_dict(self.no_slots, self.optimizer)
            return (self.state,)

        def peer_load(state: Any) -> None:
            (peers.load_zero if is_zero else peers.load_fsdp2)(state, *pair)

        slots = 2 * self.total_bytes // 3 // self.accelerator.num_processes
        created = {"host_bytes" if self.device.type == "cpu" else "device_bytes": slots}
        # ZeRO-3's setter raises on a size that does not divide.
        if self.engine != "fsdp1" and (self.engine != "zero3" or self.divides):
            yield "peer load", Operation(peer_load, source, self._was_loaded)
        yield "load", Operation(self.load, source, self._was_loaded)
        yield "fresh load", Operation(self.load, without_slots, self._was_loaded, **created)

    def _files(self) -> Iterator[tuple[str, Operation]]:
        ours, theirs = self.folder / "ours", self.folder / "theirs"

        def save(out: Any = None, blocking: bool = True) -> Any:
            return write_state_dict(self.get(form="sharded", out=out), ours, blocking=blocking)

        yield "save", Operation(save, lambda: (self.sharded,))
        yield "restore", Operation(lambda: self.load(read_state_dict(ours)), self.scramble, self._was_loaded)
        yield "peer save", Operation(lambda: peers.save_state(self.accelerator, theirs))
        yield "peer restore", Operation(lambda: self.accelerator.load_state(theirs), self.scramble, self._was_loaded)
        yield "background save", Operation(save, lambda: (self.sharded, False), in_background=True)
        yield "fresh save", Operation(save)
        yield from self._checksums(ours)
        if self.engine == "fsdp2":
            peer = partial(peers.async_save, self.model, self.optimizer, self.folder / "dcp")
            yield "peer background save", Operation(peer, in_background=True)

    def _checksums(self, ours: Path) -> Iterator[tuple[str, Operation]]:
        """There is no option to turn checksums off, so these put empty functions in their place."""

        def unchecked_save() -> None:
            with mock.patch.object(blocks, "zlib", SimpleNamespace(crc32=lambda *_: 0)):
                write_state_dict(self.get(form="sharded", out=self.sharded), self.folder / "unchecked")

        def evicted() -> tuple[()]:
            write_state_dict(self.sharded, ours)
            self.scramble()
            for path in ours.glob("*.safetensors"):
                with open(path, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return ()

        def restore() -> None:
            self.load(read_state_dict(ours))

        unchecked_restore = mock.patch.object(blocks.BlockFile, "read_blocks", lambda *_: b"")(restore)
        yield "unchecked save", Operation(unchecked_save)
        yield "cold restore", Operation(restore, evicted, self._was_loaded)
        yield "unchecked cold restore", Operation(unchecked_restore, evicted, self._was_loaded)

    def _deepspeed_files(self) -> Iterator[tuple[str, Operation]]:
        folder = self.folder / "deepspeed"

        def saved() -> tuple[()]:
            if self.accelerator.is_main_process:
                shutil.rmtree(folder / "universal", ignore_errors=True)
            self.model.save_checkpoint(folder, "zero")
            return self.scramble()

        def load() -> None:
            state = read_state_dict(folder)
            self.load({"model": state["models"][0], "optimizer": state["optimizers"][0]})

        yield "convert", Operation(load, saved, self._was_loaded)
        yield "peer convert", Operation(lambda: peers.convert_and_load(self.model, folder), saved, self._was_loaded)

    def _bare_copies(self) -> Iterator[tuple[str, Operation]]:
        def new_share() -> tuple[torch.Tensor]:
            count = self.total_bytes // 4 // self.accelerator.num_processes
            return (torch.ones(count, device=self.device),)

        def earlier(result: Any) -> Any:
            pin = self.device.type == "cuda"
            return tree_map_only(torch.Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype, pin_memory=pin), result)

        def pairs() -> tuple[list[torch.Tensor], list[torch.Tensor]]:
            # One copy for this process's piece of each weight and slot. The sharded form has those as rows.
            tensors = [piece for stack in _tensors(self.sharded) for piece in stack]
            return earlier(tensors), [tensor.to(self.device, copy=True) for tensor in tensors]

        def copy_each(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
            for destination, source in zip(destinations, sources):
                destination.copy_(source, non_blocking=True)

        def same_pieces(result: Any) -> None:
            torch.testing.assert_close(_tensors(result), _tensors(self.sharded), rtol=0, atol=0)

        def sharded_out(out: Any) -> Any:
            return self.get(form="sharded", out=out)

        yield "floor", Operation(peers.floor, new_share)
        yield "get out", Operation(lambda out: self.get(out=out), lambda: (earlier(self.state),), self._agrees)
        yield "sharded out", Operation(sharded_out, lambda: (earlier(self.sharded),), same_pieces)
        yield "copy", Operation(copy_each, pairs)

    def _streams(self) -> Iterator[tuple[str, Operation]]:
        accelerator, model, folder = self.accelerator, self.model, self.folder / "export"

        def ours() -> Any:
            return accelerator.iter_state_dict(model, all_processes=True, map_location="on_device")

        def timed(stream: Callable[[], Any]) -> Operation:
            def agrees(_: object) -> None:
                for name, tensor in stream():
                    assert not self.state or torch.equal(tensor.cpu(), self.state["model"][name]), name

            return Operation(lambda: deque(stream(), maxlen=0), check=agrees)

        def stock_export() -> None:
            if state := accelerator.get_state_dict(model):
                accelerator._write_model(folder, _FILE_SIZE, True, state)

        def was_exported(_: None) -> None:
            files = [load_file(file) for file in folder.glob("*.safetensors")]
            saved = {name: tensor for file in files for name, tensor in file.items()}
            assert not self.state or all(torch.equal(saved[name], self.state["model"][name]) for name in self.names)

        yield "stream", timed(ours)
        yield "peer stream", timed(lambda: getattr(peers, f"stream_{self.engine}")(model))
        yield "export", Operation(lambda: accelerator.save_model(model, folder, _FILE_SIZE), check=was_exported)
        yield "peer export", Operation(stock_export)

    def _agrees(self, state: Any) -> None:
        """Whether `state` has the values of our first result. The peer's get makes that an independent check."""
        for name in self.names if self.accelerator.is_main_process else ():
            assert torch.equal(state["model"][name].cpu(), self.state["model"][name]), name
            for moment in peers.MOMENTS:
                ours, theirs = (each["optimizer"]["state"][name][moment] for each in (self.state, state))
                assert torch.equal(ours, theirs.cpu()), (name, moment)

    def _was_loaded(self, _: None) -> None:
        self._agrees(self.get())
