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
"""Small tensors that are alike travel in stacks. Each must still get its own values, and its own memory."""

import copy
import functools
import unittest
from unittest import mock

import torch
from parameterized import parameterized
from torch import nn
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from accelerate.state_dict.pipeline import pack
from accelerate.state_dict.transport import plan, stacks
from accelerate.test_utils.testing import slow
from accelerate.utils import gather_object, is_deepspeed_available, read_state_dict, write_state_dict

from ..checks import Box, assert_raises_everywhere, on_main, tensors_of
from ..harness import (
    ROUNDING,
    HostPeak,
    assert_same,
    launch,
    make_accelerator,
    require_peak_memory,
    temporary_folder,
    tiered,
)


ENGINES = ["ddp", "fsdp2", "fsdp1", *(["zero2", "zero3"] if is_deepspeed_available() else [])]
# Over 3 processes these split unevenly, in the middle of a row, or leave a process with nothing.
SHAPES = [(5, 3), (7,), (2, 3, 4), (1, 4)]
MIB = 1 << 20


class Alike(nn.Module):
    """Its weights are whole numbers, and no two elements are equal."""

    def __init__(self, first):
        super().__init__()
        shapes = [torch.Size(shape) for shape in SHAPES * 9]
        values = torch.arange(sum(shape.numel() for shape in shapes)) + float(first)
        parts = values.split([shape.numel() for shape in shapes])
        self.weights = nn.ParameterList(part.view(shape).clone() for part, shape in zip(parts, shapes))

    def forward(self, x):
        return torch.cat([weight.flatten() for weight in self.weights]) * x


def prepared(engine):
    # A few tensors fill a round.
    plan._ROUND_BYTES, plan._TENSORS_IN_A_ROUND = 128, 2
    accelerator = make_accelerator(engine)
    model = nn.Sequential(Alike(0))
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    return accelerator, model


def weights_from(first):
    return dict(nn.Sequential(Alike(first)).state_dict())


def assert_computes_with(accelerator, model, first):
    with torch.no_grad():
        assert torch.equal(model(torch.ones((), device=accelerator.device)).cpu(), Alike(first)(1))


def values(engine):
    accelerator, model = prepared(engine)
    get, load = accelerator.get_state_dict, accelerator.load_from_state_dict
    state = get(model, all_processes=True)
    assert_same(state, weights_from(0))
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in state.values())
    halves = {name: tensor.half() for name, tensor in weights_from(0).items()}
    assert_same(get(model, all_processes=True, dtype=torch.float16), halves)

    # Tensors of one shape come in several dtypes, and not all are contiguous.
    given = weights_from(1000)
    for i, name in enumerate(given):
        given[name] = given[name].to([torch.float16, torch.float64, torch.float32][i % 3])
        if i % 5 == 0:
            given[name] = torch.stack([given[name]] * 2, dim=-1)[..., 0]
    load(on_main(accelerator, given), model)
    assert_computes_with(accelerator, model, 1000)

    # Only some tensors of each stack have one to reuse.
    out = {name: tensor for i, (name, tensor) in enumerate(state.items()) if i % 3}
    state = get(model, all_processes=True, out=out)
    assert_same(state, weights_from(1000))
    assert all(state[name] is tensor for name, tensor in out.items())


def with_adam():
    model = nn.Sequential(Alike(0))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.0, betas=(0.5, 0.75))}


def slots_after_a_step():
    """Each element's gradient is its own value."""
    return [{"step": torch.tensor(1.0), "exp_avg": v / 2, "exp_avg_sq": v**2 / 4} for v in weights_from(0).values()]


def take_sharded(engine, bucket_bytes):
    pack.BUCKET_BYTES = bucket_bytes
    accelerator = make_accelerator(engine)
    model, optimizer = accelerator.prepare(*with_adam().values())
    accelerator.backward(model(Alike(0)(1).detach().to(accelerator.device)).sum())
    optimizer.step()
    get = functools.partial(accelerator.get_state_dict, {"model": model, "optimizer": optimizer})
    slots = get(all_processes=True)["optimizer"]["state"]
    assert_same([slots[name] for name in weights_from(0)], slots_after_a_step(), **ROUNDING)

    part = get(form="sharded")
    assert max(tensor.nbytes for tensor in tensors_of(part)) <= bucket_bytes
    assert bucket_bytes < MIB or len(tensors_of(part)) < len(slots)
    strided = tree_map_only(torch.Tensor, lambda tensor: tensor.new_zeros(*tensor.shape, 2)[..., 0], part)
    refilled = get(form="sharded", out=strided)
    assert list(map(id, tensors_of(refilled))) == list(map(id, tensors_of(strided)))
    return part, refilled, get(form="sharded", dtype=torch.float16)


def open_sharded(saves):
    accelerator = make_accelerator("single")
    for parts in saves:
        into = with_adam()
        into["model"].load_state_dict(weights_from(1000))
        accelerator.load_from_state_dict(list(parts), into)
        assert_same(dict(into["model"].state_dict()), weights_from(0))
        slots = into["optimizer"].state
        assert_same([slots[weight] for weight in into["model"].parameters()], slots_after_a_step(), **ROUNDING)


def save_to_folder(engine, folder):
    # Each shape has several stacks.
    pack.BUCKET_BYTES = 128
    accelerator, model = prepared(engine)
    write_state_dict(accelerator.get_state_dict(model, form="sharded"), folder)


def load_edited_folder(engine, folder):
    """Neighbours in a saved stack load together, wherever an edit of the dict sends them."""
    accelerator, model = prepared(engine)
    plan._ROUND_BYTES = MIB
    accelerator.load_from_state_dict(weights_from(1000), model)
    state, expected = read_state_dict(folder), weights_from(0)
    names = list(expected)
    for each in (state, expected):
        for shape in range(len(SHAPES)):
            alike = names[shape :: len(SHAPES)]
            each[alike[0]], each[alike[1]] = each[alike[1]], each[alike[0]]
            each[alike[7]] = each[alike[6]]
            del each[alike[4]]
    with mock.patch.object(stacks, "saved_source", wraps=stacks.saved_source) as joined:
        accelerator.load_from_state_dict(state, model, strict=False)
    assert any(gather_object([joined.called]))
    assert_same(accelerator.get_state_dict(model, all_processes=True), weights_from(1000) | expected)


class Overlapping(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.before, self.fused = (nn.Parameter(torch.full((4, 2), value)) for _ in range(2))
        self.lone = nn.Parameter(torch.full((3,), value))
        self.part, self.head = nn.Parameter(self.fused.data[:2]), nn.Parameter(self.lone.data[:2])


def edit_of_an_overlapping_tensor():
    accelerator, model, plain = make_accelerator("single"), Overlapping(2.0), Overlapping(2.0)
    # From a URL, a stack arrives in one download.
    write_state_dict(accelerator.get_state_dict(Overlapping(0.0), form="sharded"), "memory://overlapping")
    edit = {"part": torch.ones(2, 2), "head": torch.ones(2)}
    accelerator.load_from_state_dict(read_state_dict("memory://overlapping") | edit, model)
    plain.load_state_dict(Overlapping(0.0).state_dict() | edit)
    assert_same(model.state_dict(), plain.state_dict())


def damage_inside_a_stack(folder):
    accelerator, model = make_accelerator("single"), nn.ParameterList(torch.ones(1024) for _ in range(512))
    write_state_dict(accelerator.get_state_dict(model, form="sharded"), folder)
    file = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    file.write_bytes(data)
    state, model = read_state_dict(folder), nn.ParameterList(torch.zeros(1024) for _ in range(512))
    assert_raises_everywhere(ValueError, "checksum", accelerator.load_from_state_dict, state, model)
    assert not any(weight.any() for weight in model)


def dtypes():
    accelerator = make_accelerator("ddp")
    kinds = [torch.bool, torch.uint8, torch.uint16, torch.int64, torch.float8_e4m3fn, torch.bfloat16, torch.complex64]
    tensors = {f"{kind} {i}": torch.tensor([i, 1, 0]).to(kind) for kind in kinds for i in range(3)}
    tensors.update({f"conjugate {i}": torch.tensor([i + 2j, 1, 0]).conj() for i in range(3)})
    tensors.update({f"scalar {i}": torch.tensor(2**60 + i) for i in range(3)})
    tensors.update({f"empty {i}": torch.empty(0, 2) for i in range(3)})
    tensors.update({f"empty row {i}": torch.empty(0) for i in range(3)})
    images = torch.arange(72.0).view(3, 2, 3, 2, 2)
    tensors.update({f"image {i}": images[i].contiguous(memory_format=torch.channels_last) for i in range(3)})

    def listed(state):
        return {name: (tensor.dtype, tensor.shape, tensor.tolist()) for name, tensor in state.items()}

    source = Box(**{name: tensor.to(accelerator.device) for name, tensor in tensors.items()})
    assert listed(accelerator.get_state_dict(source, all_processes=True)) == listed(tensors)
    for state in (on_main(accelerator, tensors), accelerator.get_state_dict(source, form="sharded")):
        box = Box()
        accelerator.load_from_state_dict(state, box)
        assert listed(box.state) == listed(tensors)


def under_autocast():
    accelerator, model = prepared("fsdp2")
    halves = {name: tensor.half() for name, tensor in weights_from(1000).items()}
    with torch.autocast(accelerator.device.type, torch.bfloat16), torch.autocast("cpu", torch.bfloat16):
        accelerator.load_from_state_dict(on_main(accelerator, halves), model)
        assert_same(accelerator.get_state_dict(model, all_processes=True), weights_from(1000))


def cast_from_several_dtypes():
    accelerator = make_accelerator("fsdp2")
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    pieces = [
        torch.tensor([i, -2.0 * accelerator.process_index], device=accelerator.device).to(dtype)
        for i, dtype in enumerate([torch.float8_e4m3fn, torch.float64, torch.bfloat16])
    ]
    model = nn.ParameterList(nn.Parameter(DTensor.from_local(piece, mesh, [Shard(0)]), False) for piece in pieces)
    expected = {str(i): torch.tensor([i, -0.0, i, -2.0], dtype=torch.float16) for i in range(3)}
    assert_same(accelerator.get_state_dict(model, all_processes=True, dtype=torch.float16), expected)


class FailOnce(TorchFunctionMode):
    """Fails the third call of `function`, which is neither in the first round nor in the last."""

    def __init__(self, function):
        self.function, self.left = function, 3

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is self.function:
            self.left -= 1
            if not self.left:
                raise RuntimeError("out of memory")
        return func(*args, **(kwargs or {}))


def failure_between_rounds():
    accelerator, model = prepared("fsdp2")
    get, load = accelerator.get_state_dict, accelerator.load_from_state_dict
    given = on_main(accelerator, weights_from(1000))
    before = copy.deepcopy(given)
    for rank, function, call in [
        (0, torch.stack, lambda: get(model, form="full")),
        (1, torch.stack, lambda: get(model, form="full")),
        (0, torch.unbind_copy, lambda: get(model, form="full")),
        (0, torch.stack, lambda: load(given, model)),
        (1, torch.Tensor.unbind, lambda: load(given, model)),
    ]:
        with FailOnce(function if accelerator.process_index == rank else None):
            assert_raises_everywhere(RuntimeError, f"On process {rank}: .*out of memory", call)
    assert_same(given, before)
    load(given, model)
    assert_computes_with(accelerator, model, 1000)


def memory():
    accelerator = make_accelerator("fsdp2")
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    pieces = (torch.full((4096,), float(i), device=accelerator.device) for i in range(6400))
    model = nn.ParameterList(DTensor.from_local(piece, mesh, [Shard(0)]) for piece in pieces)
    peak = HostPeak()
    state = accelerator.get_state_dict(model, form="full")
    assert peak.rise() - sum(tensor.nbytes for tensor in tensors_of(state)) <= 128 * MIB
    peak = HostPeak()
    accelerator.load_from_state_dict(state, model)
    assert peak.rise() <= 128 * MIB < 4 * sum(weight.numel() for weight in model)


class StacksTest(unittest.TestCase):
    @tiered(ENGINES, quick=["fsdp1"])
    def test_each_tensor_gets_its_own_values(self, engine):
        launch(values, 3, engine)

    @tiered([(engine, nbytes) for engine in ENGINES for nbytes in (8 * MIB, 256)], quick=[("fsdp2", 256)])
    def test_sharded_form_keeps_each_piece_in_a_bounded_stack(self, engine, bucket_bytes):
        launch(open_sharded, 1, list(zip(*launch(take_sharded, 3, engine, bucket_bytes))))

    @tiered([("fsdp2", "fsdp2"), *zip(ENGINES, reversed(ENGINES))], quick=[("fsdp2", "fsdp2")])
    def test_an_edited_folder_loads_in_stacks(self, saving, loading):
        launch(save_to_folder, 3, saving, folder := temporary_folder(self))
        launch(load_edited_folder, 2, loading, folder)

    def test_the_later_of_two_overlapping_tensors_wins(self):
        launch(edit_of_an_overlapping_tensor, 1)

    def test_damage_inside_a_stack_is_found_before_anything_is_written(self):
        launch(damage_inside_a_stack, 1, temporary_folder(self))

    @parameterized.expand([(2,), (64,), (1024,)])
    def test_a_round_never_carries_only_a_few_tensors(self, processes):
        # Every process has a message in each round.
        for nbytes in (1 << power for power in range(25)):
            assert len(plan.rounds_for([(list(range(6400)), nbytes)], processes)) <= 100

    def test_dtypes(self):
        launch(dtypes, 2)

    @slow
    def test_cast_from_several_dtypes(self):
        launch(cast_from_several_dtypes, 2)

    @slow
    def test_autocast_changes_nothing(self):
        launch(under_autocast, 2)

    def test_failure_between_rounds_is_raised_everywhere(self):
        launch(failure_between_rounds, 2)

    @slow
    @require_peak_memory
    def test_many_small_tensors_take_bounded_memory(self):
        launch(memory, 2)
