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
The first pull request and the fork are two implementations of one format, so each is an oracle for the other.

A launched process starts with the fork. `use_first_pull_request` puts the patched release in its place.
"""

import importlib
import os
import random
import re
import sys

import numpy as np
import pytest
import torch
from state_dict.engines.deepspeed.setups import build_op
from state_dict.harness import assert_same, global_batch, launch, processes_for
from torch.distributed.fsdp import MixedPrecision

from accelerate.test_utils.testing import slow
from tools import ForkError, first_pull_request, patch
from tools.release import Release
from tools.workspace import write_files


OFFLOAD = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}}
# For each case: the engine, and the arguments of `make_accelerator`.
SETUPS = {
    "single": ("single", {"mixed_precision": "fp16"}),
    "ddp": ("ddp", {"gradient_accumulation_steps": 2}),
    "fsdp1": ("fsdp1", {}),
    # If buffers are cast too, torch gives them back in their first dtype, and the fork in the one that they have.
    "fsdp1_flat": ("fsdp1_flat", {"fsdp": {"mixed_precision_policy": MixedPrecision(param_dtype=torch.bfloat16)}}),
    "fsdp2": ("fsdp2", {}),
    "hsdp": ("hsdp", {}),
    "zero1": ("zero1", {"mixed_precision": "bf16", "deepspeed": {"data_types": {"grad_accum_dtype": "fp32"}}}),
    "zero2": (
        "zero2",
        {"mixed_precision": "fp16", "deepspeed": {"zero_optimization": {"round_robin_gradients": True}}},
    ),
    "zero3": ("zero3", {"mixed_precision": "bf16"}),
    "zero3_offload": ("zero3", {"deepspeed": OFFLOAD}),
}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """The release with the first pull request."""
    folder, release = tmp_path_factory.mktemp("first_pull_request"), Release.pinned()
    write_files(folder, release.source_tree() | first_pull_request.commits(release)[-1].files)
    return folder


def use_first_pull_request(tree):
    harness = ("state_dict.harness.engines", "state_dict.harness.job")
    for name in [name for name in sys.modules if name.partition(".")[0] == "accelerate" or name in harness]:
        del sys.modules[name]
    sys.path[:0] = [str(tree / "src"), str(tree / "tests")]
    assert not hasattr(importlib.import_module("accelerate").Accelerator, "iter_state_dict"), "This is the fork"


def new_accelerator(setup):
    engine, options = SETUPS.get(setup, (setup, {}))
    return importlib.import_module("state_dict.harness.engines").make_accelerator(engine, **options)


def new_job(setup, seed):
    accelerator = new_accelerator(setup)
    random.seed(seed + accelerator.process_index)
    np.random.seed(seed + accelerator.process_index)
    return importlib.import_module("state_dict.harness.job").Job(accelerator, seed)


def train(tree, setup, state=None):
    """Trains without a stop, and then resumes from `state`. With no `tree`, this runs on the fork."""
    if tree:
        use_first_pull_request(tree)
    job = new_job(setup, seed=0)
    get = job.accelerator.get_state_dict
    job.train(4)
    states = {"everything": get(), "dict": get({**job.targets, "epoch": 1}), "optimizer": get(job.optimizer)}
    uninterrupted = job.train(4), get({"model": job.model})
    if state is not None:
        job = new_job(setup, seed=1)
        job.accelerator.load_from_state_dict(state if job.accelerator.is_main_process else None)
        assert_same((job.train(4), job.accelerator.get_state_dict({"model": job.model})), uninterrupted)
    return states


def without_notes(state):
    """Each implementation has one key in its header that changes no value, and that the other does not write."""
    header = {k: v for k, v in state["_accelerate"].items() if k not in ("scheduler_ticks", "optional_keys")}
    return {**state, "_accelerate": header}


def compare(tree, setup):
    count = processes_for(SETUPS[setup][0])
    fork = launch(train, count, None, setup)[0]
    first = launch(train, count, tree, setup, fork["everything"])[0]
    for name in fork:
        assert_same(without_notes(first[name]), without_notes(fork[name]), path=name)
    launch(train, count, None, setup, first["everything"])


def test_the_two_agree_on_fsdp2(tree):
    compare(tree, "fsdp2")


@pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup != "fsdp2"])
@slow
def test_the_two_agree(tree, setup):
    if setup == "zero3_offload":
        build_op("CPUAdam")
    compare(tree, setup)


def run_own_checks(tree, engine):
    use_first_pull_request(tree)
    importlib.import_module("test_state_dict").check_all(lambda: new_accelerator(engine))


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp1_flat", "fsdp2", "zero1", "zero3"])
@slow
def test_its_own_checks_pass_on_the_engines_that_its_launcher_needs_gpus_for(tree, engine):
    launch(run_own_checks, 2, tree, engine)


def move(tree, engines, state=None):
    """Loads `state` on each of `engines` and checks that it comes back. With no `state`, takes one on the first."""
    use_first_pull_request(tree)
    for engine in engines:
        accelerator = importlib.import_module("state_dict.harness.engines").make_accelerator(engine)
        job = importlib.import_module("state_dict.harness.job").Job(accelerator)
        targets = {"model": job.model, "optimizer": job.optimizer}
        if state is None:
            job.train(2)
            return job.accelerator.get_state_dict(targets)
        job.accelerator.load_from_state_dict(state, targets)
        if found := job.accelerator.get_state_dict(targets):
            assert_same(found["model"], state["model"])
            assert_same(found["optimizer"]["state"], state["optimizer"]["state"])


@slow
def test_its_state_moves_to_other_engines_and_more_processes(tree):
    state = launch(move, 2, tree, ["fsdp2"])[0]
    launch(move, 3, tree, ["ddp", "fsdp1", "fsdp1_flat", "zero2", "zero3"], state)


def resume_with_separate_calls(tree):
    use_first_pull_request(tree)
    job = new_job("zero3", seed=0)
    job.train(2)
    state = job.accelerator.get_state_dict({**job.targets, "optimizer": None})
    optimizer = job.accelerator.get_state_dict(job.optimizer)
    if state:
        state["model"] = {name: value.bfloat16() for name, value in state["model"].items()}
    uninterrupted = job.train(2), job.accelerator.get_state_dict({"model": job.model})

    job = new_job("zero3", seed=1)
    load = job.accelerator.load_from_state_dict
    assert load(optimizer, job.optimizer).skipped_keys == ["master_weights"]
    load(state, {**job.targets, "optimizer": None})
    assert load(optimizer, job.optimizer).skipped_keys == []
    # DeepSpeed has no `GradScaler`, so a move from it or to it says that the loss scale stays behind.
    scaler = {"scaler": torch.amp.GradScaler("cpu")}
    assert load(state, scaler).skipped_keys == ["scaler"]
    assert load(job.accelerator.get_state_dict(scaler), {"scaler": None}).skipped_keys == ["scaler"]
    assert_same((job.train(2), job.accelerator.get_state_dict({"model": job.model})), uninterrupted)


@slow
def test_an_optimizer_alone_keeps_the_precision_of_its_master_weights(tree):
    launch(resume_with_separate_calls, 2, tree)


# The docs' recipe with the state of everything, which on the fork has the dataloader's position too.
RESUME_EVERYTHING = """
if resume_from is not None:
    accelerator.load_from_state_dict(torch.load(resume_from))
for epoch in range(progress.batches // len(dataloader), num_epochs):
    dataloader.set_epoch(epoch)
    for batch in accelerator.skip_first_batches(dataloader, progress.batches % len(dataloader)):
        train_step(batch)
        progress.batches += 1
        if progress.batches % save_every == 0 and (state := accelerator.get_state_dict()):
            torch.save(state, f"epoch_{epoch}_batch_{progress.batches - epoch * len(dataloader)}.pt")
"""


def run_program(program, resume_from=None):
    """Runs up to three epochs of six batches. Returns the batch and the loss of each step, and the last weights."""
    config = importlib.import_module("accelerate").DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
    accelerator = importlib.import_module("state_dict.harness.engines").make_accelerator(
        "ddp", dataloader_config=config
    )
    # The first pull request does not promise the same dropout masks.
    job = importlib.import_module("state_dict.harness.job").Job(accelerator, seed=bool(resume_from), dropout=0.0)
    dataloader = accelerator.prepare(torch.utils.data.DataLoader(global_batch(0), batch_size=2, shuffle=True))
    steps = []

    def train_step(batch):
        loss = job.model(batch)
        accelerator.backward(loss)
        job.optimizer.step()
        job.scheduler.step()
        job.optimizer.zero_grad()
        steps.append((batch.tolist(), loss.item()))

    names = {"torch": torch, "accelerator": accelerator, "dataloader": dataloader, "train_step": train_step}
    names.update(objects=job.targets, progress=job.progress, resume_from=resume_from, num_epochs=3, save_every=2)
    exec(program, names)
    accelerator.wait_for_everyone()
    return steps, accelerator.get_state_dict({"model": job.model}).get("model")


def resume_inside_an_epoch(tree, program, folder, other_folders):
    """Saves into `folder`, and resumes from there and from `other_folders`. With no `tree`, this runs on the fork."""
    if tree:
        use_first_pull_request(tree)
    (folder / "resumed").mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    steps, weights = run_program(program)
    assert len(steps) == 18
    os.chdir("resumed")
    for saves in (folder, *other_folders):
        for epoch, batches in ((0, 2), (0, 6), (1, 4)):
            resumed = run_program(program, saves / f"epoch_{epoch}_batch_{batches}.pt")
            assert_same(resumed, (steps[6 * epoch + batches :], weights))


@pytest.mark.parametrize("targets", ["documented", "everything"])
@slow
def test_a_program_that_resumes_inside_an_epoch_runs_unchanged_on_the_fork(tree, tmp_path, targets):
    page = (tree / "docs/source/usage_guides/state_dict.md").read_text()
    (documented,) = re.findall(r"## Resuming a dataloader\n.*?```python\n(.*?)```", page, re.DOTALL)
    program = documented if targets == "documented" else RESUME_EVERYTHING
    launch(resume_inside_an_epoch, 2, tree, program, tmp_path / "first", [])
    launch(resume_inside_an_epoch, 2, None, program, tmp_path / "fork", [tmp_path / "first"])


def states_that_only_the_fork_writes():
    job = new_job("ddp", seed=0)
    get, states = job.accelerator.get_state_dict, {}
    states["sharded form"] = get(form="sharded")
    job.train(1)
    states["format version 2"] = get()
    job.train(1)
    job.progress.batches += job.accelerator.process_index
    states["per_process"] = get()
    job.progress.batches = 2
    job.accelerator.prepare(torch.utils.data.DataLoader(range(8)))
    states["dataloaders/0"] = get()
    return states


def refuse(tree, states):
    use_first_pull_request(tree)
    job = new_job("ddp", seed=1)
    get = job.accelerator.get_state_dict
    before = get()
    for name, state in states.items():
        with pytest.raises((ValueError, NotImplementedError), match=name):
            job.accelerator.load_from_state_dict(state)
    assert_same(get(), before)

    job.progress.batches = job.accelerator.process_index
    with pytest.raises(NotImplementedError, match="custom/0 differs between the processes"):
        get()
    stage = torch.nn.Linear(2, 2)
    for target in (stage, torch.optim.SGD(stage.parameters())):
        with pytest.raises(NotImplementedError, match="stage differs between the processes"):
            get({"stage": target})
    with pytest.raises(NotImplementedError, match="bitsandbytes"):
        get({"model": torch.nn.Sequential(importlib.import_module("bitsandbytes.nn").Linear4bit(2, 2))})
    job.train(1)
    with pytest.raises(NotImplementedError, match="middle of a gradient accumulation"):
        get(job.optimizer)
    job = new_job("zero3", seed=0)
    job.progress.batches = job.model.module.state_dict()
    with pytest.raises(NotImplementedError, match="a weight under ZeRO"):
        job.accelerator.get_state_dict()
    job = new_job("zero0", seed=0)
    with pytest.raises(NotImplementedError, match="ZeRO stage 0"):
        job.accelerator.get_state_dict()


@slow
def test_it_refuses_by_name_what_only_the_fork_can_do(tree):
    launch(refuse, 2, tree, launch(states_that_only_the_fork_writes, 2)[0])


def test_the_patches_stay_small_enough_to_review():
    release = Release.pinned()
    before = release.source_tree()
    for commit, limit in zip(first_pull_request.commits(release), (800, 400), strict=True):
        added = 0
        for name in (name for name in commit.files if name.startswith("src/")):
            lines = patch.make(name, before[name], commit.files[name]).splitlines()
            added += sum(line.startswith(b"+") for line in lines[2:])
        assert 0 < added <= limit
        before |= commit.files


def test_splicing():
    target = "import a\n\n\ndef f():\n    one\n    two\n    one\n"
    ours = (
        "unused\n# splice below: import\nimport b\n\n# splice above: def f\nc = 1\n# splice nothing\nunused\n"
        "    # splice below: two\n    three\n    # splice instead of: one\n    four\n# splice at the end\nd = 2\n"
    )
    expected = "import a\nimport b\n\n\nc = 1\n\n\ndef f():\n    one\n    two\n    three\n    four\n\n\nd = 2\n"
    assert first_pull_request.splice(target, ours, "x.py") == expected
    with pytest.raises(ForkError, match="x.py: no line .* begins with 'five'"):
        first_pull_request.splice(target, "# splice below: five\nsix\n", "x.py")
    with pytest.raises(ForkError, match="`# splice bellow` is none"):
        first_pull_request.splice(target, "# splice bellow: one\nsix\n", "x.py")
