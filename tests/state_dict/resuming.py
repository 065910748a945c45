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
"""The checks that every engine has to pass."""

import io

import torch

from accelerate.utils import LoadResult, set_seed

from .checks import snapshot
from .harness import ROUNDING, Job, PlainJob, assert_same, assert_sharded, launch, make_accelerator, processes_for


# Each precision meets each form once, and the other choices are spread over those runs. Every engine runs them all.
CASES = {
    "fresh": {"steps": 0},
    "compiled": {"compile": True, "form": "sharded", "optimizer": "sgd_momentum"},
    "bf16": {"mixed_precision": "bf16", "everything": True},
    "bf16_sharded": {"mixed_precision": "bf16", "form": "sharded", "optimizer": "sgd"},
    # Both fp16 runs stop after 4 optimizer steps, when the loss scale has grown.
    "fp16_accumulation": {"mixed_precision": "fp16", "gradient_accumulation_steps": 2, "steps": 8, "everything": True},
    "fp16_sharded": {"mixed_precision": "fp16", "form": "sharded", "steps": 4},
}
LATER_STEPS = 4


def to_bytes(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def from_bytes(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def assert_resumes(build, steps=3):
    """`build(seed)` makes a job. Another one that is given its saved state goes on exactly as it does."""
    job = build(0)
    job.train(steps)
    file = to_bytes(job.accelerator.get_state_dict(job.targets))
    expected = job.train(3), snapshot(job)
    job = build(1)
    job.accelerator.load_from_state_dict(from_bytes(file), job.targets)
    assert_same((job.train(3), snapshot(job)), expected)


def _job(engine, seed, optimizer="adamw", **options):
    set_seed(seed)
    job = Job(make_accelerator(engine, **options), seed=seed, optimizer=optimizer)
    if engine not in ("single", "ddp"):
        assert_sharded(engine, job.model)
    return job


def _uninterrupted(engine, steps, options):
    job = _job(engine, 0, **options)
    job.train(steps)
    return job.train(LATER_STEPS), job.accelerator.get_state_dict(job.targets)


def _stop(engine, steps, everything, form, options):
    job = _job(engine, 0, **options)
    job.train(steps)
    state = job.accelerator.get_state_dict(*([] if everything else [job.targets]), form=form)
    # Saved only after more training, which must not reach into a snapshot.
    return job.train(LATER_STEPS), to_bytes(state)


def _uninterrupted_then_stop(engine, steps, everything, form, options):
    # In this order, nothing that taking the state does to the process can reach the run that it is compared with.
    return _uninterrupted(engine, steps, options), *_stop(engine, steps, everything, form, options)


def _go_on(engine, files, everything, options):
    job = _job(engine, 1, **options)
    state = from_bytes(files[job.accelerator.process_index])
    result = job.accelerator.load_from_state_dict(state, *([] if everything else [job.targets]))
    assert result == LoadResult()
    return job.train(LATER_STEPS), job.accelerator.get_state_dict(job.targets)


def check_resumes(engine, processes=None, steps=3, everything=False, form="full", **options):
    processes = processes or processes_for(engine)
    results = launch(_uninterrupted_then_stop, processes, engine, steps, everything, form, options)
    (expected, *_), losses, files = zip(*results)
    assert losses[0] == expected[0], "Taking the state changed the run"
    assert_same(launch(_go_on, processes, engine, files, everything, options)[0], expected)


def _train_without_dropout(engine, options):
    job = Job(make_accelerator(engine, **options), dropout=0.0)
    job.train(3)
    return job.accelerator.get_state_dict(job.targets)


def check_follows_plain_torch(engine, processes=None, **options):
    state, *others = launch(_train_without_dropout, processes or processes_for(engine), engine, options)
    assert all(other == {} for other in others)
    oracle = PlainJob()
    oracle.train(3)
    assert_same(state["model"], oracle.model_state(), **ROUNDING)
    assert_same(state["optimizer"], oracle.optimizer_state(), **ROUNDING)
    assert_same(state["scheduler"], oracle.scheduler.state_dict())
    assert state["model"]["head.weight"] is state["model"]["embed.weight"]


def _stock_model_call(accelerator, model, unwrap):
    """What the call returns in Accelerate 1.16.0, by the same calls into torch."""
    if accelerator.is_fsdp2:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    return (accelerator.unwrap_model(model) if unwrap else model).state_dict()


def _model_calls(engine, compile):
    job = _job(engine, 0, compile=compile)
    accelerator, model = job.accelerator, job.model
    expected = accelerator.get_state_dict(model, all_processes=True)
    for args, kwargs in [((model,), {}), ((), {"model": model}), ((model, False), {}), ((model,), {"unwrap": False})]:
        state = accelerator.get_state_dict(*args, **kwargs)
        stock = _stock_model_call(accelerator, model, unwrap=len(args) < 2 and "unwrap" not in kwargs)
        assert type(state) is type(stock) and list(state) == list(stock)
        assert_same(state, stock)
        if not accelerator.is_fsdp2:
            assert all(state[key].data_ptr() == stock[key].data_ptr() for key in stock), "These are the live tensors"

        state = from_bytes(to_bytes(state))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        accelerator.load_from_state_dict(state, model)
        assert_same(accelerator.get_state_dict(model, all_processes=True), expected)


def check_model_call_is_stock(engine, compile):
    launch(_model_calls, processes_for(engine), engine, compile)
