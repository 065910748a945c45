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
"""torchao's tensor subclasses: low-bit optimizer state, quantized weights and float8 training."""

import unittest
from functools import partial

import pytest
import torch
from torch import nn

from accelerate import init_empty_weights
from accelerate.test_utils.testing import require_torchao, slow
from accelerate.utils import (
    AORecipeKwargs,
    flatten_state_dict,
    read_state_dict,
    unflatten_state_dict,
    write_state_dict,
)

from ..checks import Box, assert_raises_everywhere, on_main
from ..harness import assert_same, launch, on_accelerator, processes_for, temporary_folder, tiered
from ..resuming import from_bytes, to_bytes
from .jobs import Net, QuantizedJob, int8_frozen, low_bit, opened
from .resuming import check_resume


def int8_training():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    model = Net()
    quantize_(model.base, int8_weight_only_quantized_training())
    return model


class NF4Linear(nn.Linear):
    def __init__(self, *args, **kwargs):
        from torchao.quantization import to_nf4

        super().__init__(*args, **kwargs)
        self.weight = nn.Parameter(to_nf4(self.weight, 32, 16), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype))


def nf4():
    return Net(NF4Linear)


# gloo gathers no float8. With a bias beside them, FSDP2 gathers the weights as bytes.
WITH_BIAS = partial(Net, bias=True)


def float8_job(engine, seed=0):
    from torchao.float8 import Float8LinearConfig

    # Only a GPU multiplies in float8 itself.
    recipe = AORecipeKwargs(Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True))
    return QuantizedJob(engine, WITH_BIAS, seed=seed, mixed_precision="fp8", kwargs_handlers=[recipe])


CASES = {
    "adamw_8bit": lambda: (Net, low_bit()),
    "adamw_4bit": lambda: (Net, low_bit("AdamW4bit")),
    "adamw_fp8": lambda: (Net, low_bit("AdamWFp8")),
    "int8_training": lambda: (int8_training, low_bit()),
    "int8": lambda: (int8_frozen, torch.optim.AdamW),
    "nf4": lambda: (nf4, torch.optim.AdamW),
}


def resume(engine, cases, folder):
    for case in cases:
        check_resume(partial(QuantizedJob, engine, *CASES[case]()), folder / case)


def matches_plain_torch(engine, cases):
    for case in cases:
        job, plain = (QuantizedJob(each, *CASES[case]()) for each in (engine, None))
        job.train(range(2), same_data=True), plain.train(range(2))
        state = job.get(all_processes=True)
        assert "'class'" in repr(plain.plain_state())
        assert_same(opened({"model": state["model"], "slots": state["optimizer"]["state"]}), plain.plain_state())

        # Plain torch goes on from it.
        other = QuantizedJob(None, *CASES[case](), seed=1)
        other.model.load_state_dict(state["model"])
        other.optimizer.load_state_dict(state["optimizer"])
        assert_same(other.train(range(2, 4)), plain.train(range(2, 4)), path=case)
        # And the other way round.
        job.load(on_main(job.accelerator, {key: target.state_dict() for key, target in plain.targets.items()}))
        assert_same(job.train(range(4, 7), same_data=True), plain.train(range(4, 7)), path=case)


def uneven_state(folder):
    # 33 rows of 256 are cut between two blocks, but 33 columns are not.
    make_job = partial(QuantizedJob, "fsdp2", partial(Net, rows=33, columns=256), low_bit())
    slots = check_resume(make_job, folder / "aligned").get(all_processes=True)["optimizer"]["state"]
    assert slots["base.0.weight"]["exp_avg"].scale.shape == (33,)

    # Only the process with 64 of the 127 rows quantizes its piece.
    make_job = partial(QuantizedJob, "fsdp2", partial(Net, rows=127), low_bit())
    job = check_resume(make_job, folder / "mixed", full=False)
    assert_raises_everywhere(NotImplementedError, "cannot be joined exactly.*form='sharded'", job.get)
    alone = job.accelerator.get_state_dict(job.optimizer, form="sharded")
    job.accelerator.load_from_state_dict(alone, job.optimizer)

    plain = QuantizedJob(None, partial(Net, rows=68), low_bit())
    plain.train(range(1))
    job = QuantizedJob("fsdp2", partial(Net, rows=68), low_bit(), seed=1)
    before, state = job.get(), {key: target.state_dict() for key, target in plain.targets.items()}
    assert_raises_everywhere(ValueError, "base.0.weight/exp_avg: .*cannot be cut exactly", job.load, state)
    assert_same(job.get(), before)


def float8(engine, folder):
    job = check_resume(partial(float8_job, engine), folder)
    state = job.get(all_processes=True)
    weight = state["model"]["base.0.weight"]
    assert type(weight).__name__ == "WeightWithDynamicFloat8CastTensor"
    assert type(state["optimizer"]["state"]["base.0.weight"]["exp_avg"]) is torch.Tensor
    assert_same(job.get(all_processes=True, dtype=torch.bfloat16)["model"]["base.0.weight"], weight._tensor.bfloat16())

    # The weights are ordinary values, so they move to and from a job without float8.
    pretrained = WITH_BIAS().state_dict()
    job.accelerator.load_from_state_dict(pretrained, job.model)
    assert_same(job.get(all_processes=True)["model"]["base.2.weight"]._tensor, pretrained["base.2.weight"])
    plain = QuantizedJob(engine, WITH_BIAS)
    plain.load(state)
    assert_same(plain.get(all_processes=True)["model"]["base.0.weight"], weight._tensor)


def hooked(make_model):
    """Saves its base under another name."""
    model = make_model()

    def rename(state, old, new):
        state.update({key.replace(old, new): state.pop(key) for key in list(state) if old in key})

    model.register_load_state_dict_pre_hook(lambda _, state, *rest: rename(state, "trunk.", "base."))
    return model


def load_code_and_other_holders(engine):
    job = QuantizedJob(engine, int8_training, low_bit())
    job.train(range(2))
    state, held = job.get(all_processes=True), job.accelerator.get_state_dict(Box(**job.optimizer.state_dict()))
    expected = job.train(range(2, 4))

    other = QuantizedJob(engine, partial(hooked, int8_training), low_bit(), seed=1)
    other.load(state)
    assert_same(other.train(range(2, 4)), expected)
    old = {key.replace("base.", "trunk."): value for key, value in state["model"].items()}
    if engine != "fsdp2":
        other.load({**state, "model": old})
        assert_same(other.train(range(2, 4)), expected)

    # An optimizer that has made no slots yet, inside a custom object.
    other = QuantizedJob(engine, int8_training, low_bit(), seed=1)
    box = Box(optimizer=other.optimizer)
    box.state_dict, box.load_state_dict = lambda: box.state["optimizer"].state_dict(), other.optimizer.load_state_dict
    other.accelerator.load_from_state_dict(state["model"], other.model)
    other.accelerator.load_from_state_dict(held, box)
    assert_same(other.train(range(2, 4)), expected)


def one_process():
    from torchao.quantization import Int8WeightOnlyConfig, PerTensor, quantize_

    job = QuantizedJob("single", int8_frozen)
    accelerator, load = job.accelerator, job.accelerator.load_from_state_dict
    state = from_bytes(to_bytes(accelerator.get_state_dict(job.model, form="full")))
    assert_same(opened(job.get(dtype=torch.bfloat16)["model"]["base.0.weight"]), opened(state["base.0.weight"]))

    coarse = Net()
    quantize_(coarse.base, Int8WeightOnlyConfig(granularity=PerTensor()))
    for wrong, message in [
        (Net(), "is a plain tensor in the state, and a `Int8Tensor` here"),
        (nf4(), "NF4Tensor` in the state"),
        (coarse, "has a part 'scale' that has shape"),
    ]:
        with pytest.raises(ValueError, match=f"base.0.weight: .*{message}"):
            load(wrong.state_dict(), job.model)
    assert_same(opened(job.model.state_dict()), opened(state))
    with pytest.raises(ValueError, match="should be a tensor, and is a `Int8Tensor`"):
        load(state, Net())

    # A tied weight stays one, needs one name, and comes once in a stream.
    tied, other = (nn.Sequential(model.base[0], model.base[0]) for model in (int8_frozen(), int8_frozen()))
    saved = accelerator.get_state_dict(tied, form="full")
    assert saved["0.weight"] is saved["1.weight"]
    assert accelerator.iter_state_dict(tied).aliases == {"1.weight": "0.weight"}
    with pytest.raises(ValueError, match="is tied to '0.weight'"):
        load({**saved, "1.weight": state["base.0.weight"]}, other)
    load({"1.weight": saved["1.weight"]}, other)
    assert_same(opened(other.state_dict()), opened(saved))

    with init_empty_weights():
        empty = Net()
    quantize_(empty.base, Int8WeightOnlyConfig())
    load(state, empty)
    assert_same(empty(torch.ones(2, 16)), job.model(torch.ones(2, 16)))

    # A file names classes, and can neither import nor call anything.
    tensors, metadata = flatten_state_dict(nf4().state_dict())
    for old, new, message in [
        (":NF4Tensor", ":Another", "needs the class `Another`, which this program has not imported"),
        (":SubclassTensorArgs", ":LinearNF4", "Only the dataclasses"),
        ('"n_blocks"', '"blocks"', "is damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            unflatten_state_dict(tensors, {key: text.replace(old, new) for key, text in metadata.items()})


def save(folder):
    job = QuantizedJob("fsdp2", int8_training, low_bit())
    job.train(range(2))
    write_state_dict(job.get(form="sharded"), folder)
    return opened(job.get())


def load_saved(engine, folder):
    job = QuantizedJob(engine, int8_training, low_bit(), seed=1)
    job.load(read_state_dict(folder))
    state = opened(job.get())
    job.train(range(1))
    return state


@require_torchao
class TorchAOTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    @slow
    def test_quantized_weights_and_state_resume_under_fsdp2(self):
        launch(resume, 2, "fsdp2", ["int8_training"], self.folder)

    @tiered(["single", "ddp", "fsdp2"], quick=[])
    def test_resume(self, engine):
        cases = ["adamw_4bit", "adamw_fp8", "nf4"] if engine == "fsdp2" else ["adamw_8bit", "int8", "nf4"]
        launch(resume, processes_for(engine), engine, cases, self.folder)

    @tiered(["ddp", "fsdp2"], quick=[])
    def test_the_full_form_is_that_of_plain_torch(self, engine):
        launch(matches_plain_torch, 2, engine, ["adamw_8bit", "adamw_4bit", "nf4"])

    @slow
    @on_accelerator
    def test_on_an_accelerator(self):
        launch(resume, 2, "fsdp2", ["int8_training"], self.folder)

    @slow
    def test_uneven_shards(self):
        launch(uneven_state, 2, self.folder)

    @slow
    def test_another_number_of_processes(self):
        expected = launch(save, 2, self.folder)[0]
        for engine, count in [("single", 1), ("fsdp2", 4)]:
            state = launch(load_saved, count, engine, self.folder)[0]
            assert_same(state["model"], expected["model"])
            assert_same(state["optimizer"]["state"], expected["optimizer"]["state"])

    @slow
    def test_float8(self):
        launch(float8, 2, "fsdp2", self.folder)

    @tiered(["single", "fsdp2"], quick=[])
    def test_load_code_and_custom_objects(self, engine):
        launch(load_code_and_other_holders, processes_for(engine), engine)

    def test_ties_meta_weights_and_bad_states(self):
        launch(one_process, 1)
