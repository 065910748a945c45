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
What every model-parallel layout has to pass. All processes get the same batch, so a `Run` of the unsplit model in plain
torch, which never meets the code under test, is the oracle.
"""

import copy
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest
import torch

from accelerate.utils import read_state_dict, write_state_dict

from ..checks import on_main, warnings_of
from ..harness import ROUNDING, assert_same, launch


LLAMA = {
    **{"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0},
}
UNEVEN = {"vocab_size": 33, "hidden_size": 24, "intermediate_size": 25, "num_attention_heads": 6}
LANGUAGE_MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "uneven": ("llama", {**UNEVEN, "num_key_value_heads": 3, "attention_bias": True, "tie_word_embeddings": True}),
    "one_head": ("llama", {"num_key_value_heads": 1}),
    "fused": ("phi3", {"eos_token_id": 2}),
    "experts": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def parameter_groups(model):
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    return [{"params": matrices, "name": "decay"}, {"params": others, "name": "no_decay", "weight_decay": 0.0}]


def adamw(groups):
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4, weight_decay=0.1, foreach=False)


def regression_batch(index, device="cpu"):
    return torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(index)).to(device).unbind()


def regression_loss(model, index, device):
    inputs, targets = regression_batch(index, device)
    return torch.nn.functional.mse_loss(model(inputs.to(next(model.parameters()).dtype)).float(), targets)


def language_loss(model, index, device):
    tokens = torch.randint(3, 32, (2, 8), generator=torch.Generator().manual_seed(index)).to(device)
    return model(input_ids=tokens, labels=tokens).loss


def language_model(kind, seed):
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    # After a ZeRO-3 `Accelerator`, transformers would build the model partitioned.
    unset_hf_deepspeed_config()
    family, options = LANGUAGE_MODELS[kind]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**LLAMA, **options}))
    return Run(model, adamw(parameter_groups(model)), language_loss)


@dataclasses.dataclass
class Run:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable
    accelerator: object = None
    # For a layout that has to group the parameters anew.
    make_optimizer: Callable = adamw

    def with_optimizer(self, make):
        return dataclasses.replace(self, optimizer=make(parameter_groups(self.model)), make_optimizer=make)

    @property
    def targets(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def step(self, index):
        loss = self.loss(self.model, index, self.accelerator.device if self.accelerator else "cpu")
        self.accelerator.backward(loss) if self.accelerator else loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def train(self, first):
        """Two steps, with a learning rate that a resume has to restore."""
        losses = []
        for index in (first, first + 1):
            losses.append(self.step(index))
            for group in self.optimizer.param_groups:
                group["lr"] *= 0.8
        return losses

    def plain_state(self):
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        groups = [{**group, "params": [names[p] for p in group["params"]]} for group in self.optimizer.param_groups]
        slots = {names[parameter]: each for parameter, each in self.optimizer.state.items()}
        return copy.deepcopy({"model": self.model.state_dict(), "optimizer": {"state": slots, "param_groups": groups}})

    def load_plainly(self, state):
        self.model.load_state_dict(state["model"])
        saved = copy.deepcopy(state["optimizer"])
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                self.optimizer.state[parameter] = saved["state"][names[parameter]]
                (options,) = (each for each in saved["param_groups"] if names[parameter] in each["params"])
                group.update(lr=options["lr"], weight_decay=options["weight_decay"])


@dataclasses.dataclass
class Layout:
    """`unsplit(seed)` gives a plain `Run`, and `split(run, *arguments)` spreads that over `processes`."""

    unsplit: Callable
    split: Callable
    arguments: tuple = ()
    processes: int = 2
    # What the model computes in. Plain torch is an oracle for the losses only in fp32.
    dtype: torch.dtype = torch.float32
    # Whether an engine knows that the model is split, so that `save_model` can put it together.
    exports: bool = True

    def start(self, seed):
        print("Starting", self.split.__name__, self.arguments)
        return self.split(self.unsplit(seed), *self.arguments)


def check_layouts(*layouts):
    """Saves each layout, and resumes it in new processes. Each also loads the saves of the others of its model."""
    with tempfile.TemporaryDirectory() as folder:
        saves = [(layout, Path(folder, str(i))) for i, layout in enumerate(layouts)]
        for phase in (_save, _resume):
            for count in sorted({layout.processes for layout in layouts}):
                launch(_run_phase, count, phase, saves, count)


def check_same_setup(start, folder, bound=None):
    """
    For a run that plain torch is no oracle for. `start(seed)` goes on bit for bit from each form that it has, which is
    only the sharded one if `bound` matches the reason. Returns the last run and the sharded state.
    """
    run = start(0)
    accelerator, get = run.accelerator, run.accelerator.get_state_dict
    run.train(0)
    own = get(run.targets, form="sharded")
    write_state_dict(own, folder)
    torch.distributed.barrier()
    states = [own, read_state_dict(folder), on_main(accelerator, read_state_dict(folder))]
    if bound:
        with pytest.raises(NotImplementedError, match=f"{bound}.*form='sharded'"):
            get(run.targets)
    else:
        states += [get(run.targets), read_state_dict(folder, form="full")]
    expected = run.train(2), copy.deepcopy([p.data for p in run.model.parameters()])
    for state in states:
        run = start(1)
        run.accelerator.load_from_state_dict(state, run.targets)
        assert_same((run.train(2), [p.data for p in run.model.parameters()]), expected)
    return run, states[1]


def _run_phase(phase, saves, count):
    for layout, folder in saves:
        if layout.processes == count:
            others = [path for other, path in saves if other.unsplit is layout.unsplit and other.dtype == layout.dtype]
            phase(layout, folder, others)


def _weights_and_slots(state):
    return state["model"], state["optimizer"]["state"]


def _save(layout, folder, _):
    run, plain = layout.start(0), layout.unsplit(0)
    accelerator, get = run.accelerator, run.accelerator.get_state_dict
    initial = {name: tensor.to(layout.dtype) for name, tensor in plain.model.state_dict().items()}
    assert_same(get(run.model, dtype=layout.dtype, all_processes=True), initial)
    untrained = get(run.targets)

    losses = run.train(0)
    full, warned = warnings_of(get, run.targets, all_processes=True)
    assert not warned
    sharded = get(run.targets, form="sharded")
    # With 16-bit weights in it, the optimizer's state has the masters.
    rounded = get(run.targets, dtype=layout.dtype)
    with accelerator.iter_state_dict(run.model, all_processes=True) as stream:
        streamed = dict(stream)
    assert_same({**streamed, **{name: streamed[first] for name, first in stream.aliases.items()}}, full["model"])

    write_state_dict(get(run.targets), folder / "full")
    write_state_dict(sharded, folder / "sharded")
    if layout.exports:
        accelerator.save_model(run.model, folder / "exported", safe_serialization=True)
    torch.distributed.barrier()
    joined = read_state_dict(folder / "sharded", form="full")
    assert_same((joined["model"], joined["optimizer"]), (full["model"], full["optimizer"]))
    if layout.exports:
        exported = dict(read_state_dict(folder / "exported"))
        assert exported.keys() >= streamed.keys()
        assert_same(exported, {name: full["model"][name].to(layout.dtype) for name in exported})

    later = run.train(2)
    expected = later, _weights_and_slots(get(run.targets, all_processes=True))
    torch.save((sharded, rounded, untrained, losses, expected), folder / f"{accelerator.process_index}.pt")
    if layout.dtype == torch.float32:
        assert_same(losses, plain.train(0), **ROUNDING)
        assert_same(_weights_and_slots(full), _weights_and_slots(plain.plain_state()), **ROUNDING)
        moved = layout.unsplit(1)
        moved.load_plainly(full)
        assert_same(moved.train(2), plain.train(2), **ROUNDING)


def _resume(layout, folder, others):
    run = layout.start(1)
    accelerator = run.accelerator
    sharded, rounded, untrained, losses, expected = torch.load(folder / f"{accelerator.process_index}.pt")

    def load(state):
        result, warned = warnings_of(accelerator.load_from_state_dict, state, run.targets)
        assert not (warned or result.missing_keys or result.unexpected_keys or result.skipped_keys), (warned, result)

    for state in (rounded, sharded, read_state_dict(folder / "full"), read_state_dict(folder / "sharded")):
        load(state)
        later = run.train(2)
        assert_same((later, _weights_and_slots(accelerator.get_state_dict(run.targets, all_processes=True))), expected)
    load(untrained)
    assert_same(run.train(0), losses)

    if layout.dtype == torch.float32:
        plain = layout.unsplit(0)
        plain.train(0)
        unsplit, later = on_main(accelerator, plain.plain_state()), plain.train(2)
        for state in (unsplit, *(read_state_dict(path / "sharded") for path in others if path != folder)):
            load(state)
            assert_same(run.train(2), later, **ROUNDING)
