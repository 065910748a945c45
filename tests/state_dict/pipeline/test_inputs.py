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
"""Dicts as users have them: each loads like a clean one, or is explained."""

import copy
import tempfile
import unittest
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp

from accelerate.test_utils.testing import slow
from accelerate.utils import flatten_state_dict, unflatten_state_dict

from ..checks import assert_raises_everywhere, assert_refused, on_main, snapshot, trained
from ..harness import ROUNDING, Job, PlainJob, assert_same, launch, make_accelerator, require_transformers, tiered


ENGINES = ["ddp", "fsdp2", "fsdp1", "fsdp1_flat", "zero2", "zero3"]


def plain_job():
    plain = PlainJob()
    plain.train(3)
    return plain


def renamed(state, rename):
    return {rename(key): value for key, value in state.items()}


def model_dicts(engine):
    plain = plain_job()
    clean = plain.model_state()
    job = Job(make_accelerator(engine), seed=1)
    blank = snapshot(job, job.model)
    with tempfile.TemporaryDirectory() as folder:
        save_model(plain.model, Path(folder, "model.safetensors"))
        torch.save(clean, Path(folder, "model.pt"))
        inner = "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp"
        variants = {
            "ddp": renamed(clean, "module.{}".format),
            "compiled": renamed(clean, "_orig_mod.{}".format),
            "both": renamed(clean, "_orig_mod.module.{}".format),
            "fsdp": renamed(clean, lambda key: "_fsdp_wrapped_module." + key.replace(".mlp", inner)),
            "safetensors": load_file(Path(folder, "model.safetensors")),
            "other tied name": {key: value for key, value in clean.items() if key != "embed.weight"},
            "mapped": torch.load(Path(folder, "model.pt"), mmap=True, weights_only=True),
            "double": {key: value.double() if value.is_floating_point() else value for key, value in clean.items()},
            "strided": {key: torch.stack([value, value], -1)[..., 1] for key, value in clean.items()},
            "transposed": {key: value.t().contiguous().t() for key, value in clean.items()},
            "parameters": plain.model.state_dict(keep_vars=True),
        }
        assert len(variants["safetensors"]) == len(clean) - 1
        for name, state in variants.items():
            for given in (state, on_main(job.accelerator, state)):
                job.accelerator.load_from_state_dict(blank, job.model)
                job.accelerator.load_from_state_dict(given, job.model)
                assert_same(snapshot(job, job.model), clean, path=name)

    untied = {**clean, "head.weight": clean["head.weight"] + 1}
    assert_refused(job, on_main(job.accelerator, untied), job.model, "head.weight: is tied to 'embed.weight'")
    assert_refused(job, {**clean, "_orig_mod.offset": clean["offset"]}, job.model, "both stand for 'offset'")
    assert_refused(job, {**clean, "offset": clean["offset"].long()}, job.model, "offset: is torch.int64 in the state")


class HasModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))
        self.module = nn.Linear(2, 2, bias=False)


def submodule_called_module(engine):
    accelerator = make_accelerator(engine)
    model = accelerator.prepare(HasModule())
    for step, prefix in enumerate(["", "module."]):
        state = {"weight": torch.full((2, 2), 1.0 + step), "module.weight": torch.full((2, 2), 5.0 + step)}
        accelerator.load_from_state_dict(renamed(state, f"{prefix}{{}}".format), model)
        assert_same(accelerator.get_state_dict(model, all_processes=True), state)
    inner = {"module.weight": torch.zeros(2, 2)}
    assert accelerator.load_from_state_dict(inner, model, strict=False).missing_keys == ["weight"]
    assert_same(accelerator.get_state_dict(model, all_processes=True), {**state, **inner})


def optimizer_dicts(engine):
    plain = plain_job()
    clean = plain.optimizer_state()

    def changed(step=lambda step: step, group=lambda group: group):
        state = {name: {**slots, "step": step(slots["step"])} for name, slots in clean["state"].items()}
        return {"state": state, "param_groups": [group(options) for options in clean["param_groups"]]}

    old = ("params", "lr", "initial_lr", "betas", "eps", "weight_decay", "amsgrad")
    prefixed = changed(group=lambda group: {**group, "params": [f"module.{name}" for name in group["params"]]})
    variants = {
        "by index": copy.deepcopy(plain.optimizer.state_dict()),
        "distributed checkpoint": copy.deepcopy(dcp.get_optimizer_state_dict(plain.model, plain.optimizer)),
        "int step": changed(step=int),
        "long step": changed(step=torch.Tensor.long),
        "float16 step": changed(step=torch.Tensor.half),
        "older torch": changed(group=lambda group: {key: group[key] for key in old}),
        "other order": changed(group=lambda group: {**group, "params": group["params"][::-1]}),
        "prefixed": {**prefixed, "state": renamed(clean["state"], "module.{}".format)},
    }
    rest = {"model": plain.model_state(), "scheduler": plain.scheduler.state_dict(), "progress": {"batches": 3}}
    expected = plain.train(3)
    for name, state in variants.items():
        job = Job(make_accelerator(engine), seed=1, dropout=0.0)
        targets = {key: job.targets[key] for key in ["optimizer", *rest]}
        job.accelerator.load_from_state_dict(on_main(job.accelerator, {**rest, "optimizer": state}), targets)
        read_back = snapshot(job, job.optimizer)
        assert_same({key: read_back[key] for key in clean}, clean, path=name)
        assert_same(job.train(3), expected, path=name, **ROUNDING)

    short = variants["by index"]
    del short["state"][short["param_groups"][1]["params"].pop()]
    assert_refused(job, short, job.optimizer, "no telling which is which")
    swapped = {**clean, "param_groups": clean["param_groups"][::-1]}
    assert_refused(job, swapped, job.optimizer, "grouped differently")
    assert_refused(job, PlainJob(optimizer="sgd").optimizer_state(), job.optimizer, "another kind of optimizer")


def narrowed_step(engine):
    plain = plain_job()
    state = plain.optimizer_state()
    for slots in state["state"].values():
        # In bfloat16, 256 + 1 is 256.
        slots["step"] = torch.tensor(256, dtype=torch.bfloat16)
    job = Job(make_accelerator(engine))
    job.accelerator.load_from_state_dict(state, job.optimizer)
    job.train(3)
    assert {slots["step"].item() for slots in snapshot(job, job.optimizer)["state"].values()} == {259}


def numbered_dicts():
    def build(layers, frozen=(), named=False):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
        for i in frozen:
            model[i].requires_grad_(False)
        parameters = [(f"{i}.weight", model[i].weight) if named else model[i].weight for i in layers]
        return model, torch.optim.AdamW(parameters)

    model, optimizer = build([1, 0], named=True)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state, expected = optimizer.state_dict(), [optimizer.state[model[i].weight] for i in (0, 1)]

    accelerator = make_accelerator("ddp")
    model, optimizer = accelerator.prepare(*build([0, 1]))
    accelerator.load_from_state_dict(state, optimizer)
    assert_same([optimizer.state[model.module[i].weight] for i in (0, 1)], expected)

    # As many of its parameters are trained, but they are others.
    del state["param_groups"][0]["param_names"]
    _, optimizer = accelerator.prepare(*build([0, 1, 2], frozen=[0]))
    assert_raises_everywhere(ValueError, "no telling", accelerator.load_from_state_dict, state, optimizer)


def mistakes():
    job = trained("fsdp2", mixed_precision="fp16")
    state, targets = snapshot(job), job.targets
    everything = job.accelerator.get_state_dict(all_processes=True)
    for path in ("checkpoint.pt", Path("checkpoint.pt")):
        assert_refused(job, path, job.model, "takes a dict, not a path", TypeError)
    assert_refused(job, job.model, state["model"], "order of the arguments", TypeError)
    assert_refused(job, targets, state, "order of the arguments", TypeError)
    for key, target in targets.items():
        for whole in (state, everything):
            for strict in (True, False):
                assert_refused(job, whole, target, "If it is a whole checkpoint", strict=strict)
    assert_refused(job, state["model"], targets, "pass that object as the second argument")
    assert_refused(job, state["optimizer"], job.model, "not the state of one model")
    assert_refused(job, state["model"], job.optimizer, "not the state of one optimizer")
    (inside,) = job.accelerator.get_state_dict(job.model, form="sharded").values()
    assert_refused(job, inside, job.model, "inside of a sharded dict")
    assert_refused(job, {"model": inside}, {"model": job.model}, "model: .*inside of a sharded dict")
    other = torch.optim.lr_scheduler.ExponentialLR(PlainJob().optimizer, 0.5)
    assert_refused(job, other.state_dict(), job.scheduler, "step_size: is missing")


def composed_by_hand():
    """Results of separate calls in the user's own dict, in both forms, and an entry added to a sharded one."""
    job = trained("fsdp2")
    accelerator, expected = job.accelerator, snapshot(job)
    apart = {key: accelerator.get_state_dict(t, form="sharded") for key, t in job.targets.items() if t is not None}
    together = accelerator.get_state_dict(job.targets, form="sharded")
    for state in (apart, together):
        job.train(1)
        result = accelerator.load_from_state_dict({**state, "epoch": 4}, {**job.targets, "epoch": 0})
        assert result.values == {"epoch": 4}
        assert_same(snapshot(job), expected)


def through_safetensors():
    job = trained("fsdp2", mixed_precision="fp16")
    states = [snapshot(job), job.accelerator.get_state_dict(job.targets, form="sharded")]
    expected = job.train(3)
    for state in states:
        with tempfile.NamedTemporaryFile() as file:
            tensors, metadata = flatten_state_dict(state)
            save_file(tensors, file.name, metadata)
            with safe_open(file.name, "pt") as opened:
                state = unflatten_state_dict(load_file(file.name), opened.metadata())
            job.accelerator.load_from_state_dict(state, job.targets)
        assert job.train(3) == expected


def save_pretrained(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    accelerator = make_accelerator("fsdp2")
    config = GPT2Config(vocab_size=13, n_positions=5, n_embd=6, n_layer=1, n_head=2)
    torch.manual_seed(0)
    original = GPT2LMHeadModel(config)
    expected = copy.deepcopy(original.state_dict())
    model = accelerator.prepare(original)
    weights = accelerator.get_state_dict(model, form="full")
    if accelerator.is_main_process:
        GPT2LMHeadModel(config).save_pretrained(folder, state_dict=weights)
        assert_same(GPT2LMHeadModel.from_pretrained(folder).state_dict(), expected)
        weights = load_file(Path(folder, "model.safetensors"))
        assert "lm_head.weight" not in weights
    model = accelerator.prepare(GPT2LMHeadModel(config))
    accelerator.load_from_state_dict(weights, model)
    assert_same(accelerator.get_state_dict(model, all_processes=True), expected)


class InputsTest(unittest.TestCase):
    @tiered(ENGINES, quick=["fsdp2"])
    def test_model_dicts(self, engine):
        launch(model_dicts, 2, engine)

    @tiered(["ddp", "fsdp2", "fsdp1"], quick=[])
    def test_submodule_called_module(self, engine):
        launch(submodule_called_module, 2, engine)

    @tiered(ENGINES, quick=["fsdp1"])
    def test_optimizer_dicts(self, engine):
        launch(optimizer_dicts, 2, engine)

    @tiered(ENGINES, quick=[])
    def test_step_that_was_cast_to_bfloat16_counts_on(self, engine):
        launch(narrowed_step, 2, engine)

    def test_numbered_state_goes_to_the_right_parameters_or_none(self):
        launch(numbered_dicts, 2)

    @slow
    def test_mistakes_are_explained(self):
        launch(mistakes, 2)

    @slow
    def test_state_composed_by_hand(self):
        launch(composed_by_hand, 2)

    @slow
    def test_through_safetensors(self):
        launch(through_safetensors, 2)

    @require_transformers
    def test_save_pretrained(self):
        with tempfile.TemporaryDirectory() as folder:
            launch(save_pretrained, 2, folder)
