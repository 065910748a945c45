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
"""The options of `save_state`, `save_fsdp_model`, DeepSpeed and `torch.distributed.checkpoint`."""

import argparse
import collections
import copy
import functools
import os
import unittest
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict

from accelerate import PartialState
from accelerate.test_utils.testing import slow
from accelerate.utils import (
    DamagedCheckpointError,
    ProjectConfiguration,
    read_state_dict,
    save_fsdp_model,
    save_fsdp_optimizer,
    write_state_dict,
)
from accelerate.utils.other import TORCH_SAFE_GLOBALS

from ..checks import Box, assert_raises_everywhere, warnings_of
from ..harness import (
    ROUNDING,
    Job,
    PlainJob,
    assert_same,
    change_files,
    launch,
    make_accelerator,
    require_deepspeed,
    temporary_folder,
)
from .other_tools import STEPS, Case, save_state, without_offloading
from .saves import refused


def save_alone(state, folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)


class Options(dict):
    pass


class Items(list):
    pass


def test_containers_of_other_classes(tmp_path):
    history = collections.deque([1.0, torch.ones(2), collections.deque(), np.float64(3)], maxlen=5)
    readable = {"model": torch.nn.BatchNorm1d(2).state_dict(), "history": history, "one": collections.deque([1])}
    for factory in (None, int, str, list, set, collections.deque):
        readable[str(factory)] = collections.defaultdict(factory, a=collections.deque([2]), b=3)
    # Neither the read nor a missing key may call the factory.
    foreign = {"calls": collections.defaultdict(functools.partial(print, "called"), a=1)}
    for more in ({}, {"options": Options(rate=1), "args": argparse.Namespace(rate=1), "items": Items([1, 2])}):
        torch.save({**readable, **foreign, **more}, path := tmp_path / "file.pt")
        state, oracle = read_state_dict(path), torch.load(path, weights_only=False)
        for key in {**foreign, **more}:
            with pytest.raises(ValueError, match="file.pt: it holds a `.*weights_only=False"):
                state.pop(key)["a"]
        # `repr` shows each container's class, its `maxlen` and its factory.
        assert repr(state) == repr({key: oracle[key] for key in readable})
        assert state["model"]._metadata == oracle["model"]._metadata


class Meter:
    def __init__(self, window):
        self.window = window


def test_no_placeholder_is_left_inside_an_allowed_object(tmp_path):
    path = tmp_path / "file.pt"
    for inner in (collections.deque([1.0], maxlen=2), collections.defaultdict(int, a=1), Options(a=1), np.ones(2)):
        with_attribute = collections.OrderedDict()
        with_attribute.window = inner
        for state in ({"meter": Meter(inner)}, {"shared": inner, "meter": Meter(inner)}, with_attribute):
            torch.save(state, path)
            with torch.serialization.safe_globals([Meter]):
                refused(path, path, "cannot be rebuilt inside another object")
        # An object that is not read takes its contents with it.
        torch.save({"meter": Meter(inner), "history": collections.deque([1], maxlen=2)}, path)
        assert repr(read_state_dict(path)["history"]) == "deque([1], maxlen=2)"


def test_a_refusal_gives_its_cause_and_only_advice_that_helps(tmp_path):
    torch.save({"options": Options(a=1)}, path := tmp_path / "file.pt")
    assert "add_safe_globals" not in read_state_dict(path)["options"].reason
    with torch.serialization.safe_globals([Options]):
        refused(path, path, "but got <class")
    (loop := []).append(loop)
    torch.save({"loop": loop, "args": argparse.Namespace()}, path)
    refused(path, path, "or contains itself")


def test_a_foreign_object_blocks_only_itself(tmp_path):
    plain = {"model": {"weight": torch.ones(2)}, "best": np.float64(0.25), "step": 3}
    foreign = {"args": argparse.Namespace(rate=1), "kind": collections.deque, "inside": [1, argparse.Namespace()]}
    torch.save({**plain, **foreign, "seeds": np.arange(3)}, path := tmp_path / "file.pt")
    for form in (None, "full"):
        state = read_state_dict(path, form=form)
        assert_same({key: state[key] for key in plain}, plain)
        assert state["seeds"].tolist() == [0, 1, 2] and state["inside"][0] == 1
    uses = [copy.deepcopy, lambda entry: torch.save(entry, tmp_path / "out.pt")]
    for use in [*uses, lambda entry: write_state_dict({"entry": entry}, tmp_path / "out")]:
        for key in foreign:
            with pytest.raises(ValueError, match="file.pt: it holds a `(argparse|collections).*weights_only=False"):
                use(state[key])
    for use in (bool, len, lambda entry: entry == 1, lambda entry: entry.rate):
        with pytest.raises((ValueError, AttributeError), match="file.pt: it holds a `argparse.Namespace`"):
            use(state["args"])
    assert read_state_dict(path, weights_only=False)["args"].rate == 1
    # Nothing can stand in for these.
    for value in (argparse.Namespace(), {range(2): 1}):
        torch.save(value, path)
        refused(path, path, "weights_only=False")


@pytest.mark.parametrize("allowed", [[], TORCH_SAFE_GLOBALS])
def test_numpy_values(tmp_path, allowed):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">u2"), np.zeros(0), np.array(True), np.float16(2)]
    torch.save(arrays, tmp_path / "file.pt")
    with torch.serialization.safe_globals(allowed):
        read = read_state_dict(tmp_path / "file.pt")
    for ours, theirs in zip(read, arrays, strict=True):
        assert type(ours) is type(theirs) and ours.dtype.name == theirs.dtype.name and np.array_equal(ours, theirs)
    torch.save([np.array([None])], tmp_path / "file.pt")
    refused(tmp_path / "file.pt", "weights_only=False")


@pytest.mark.parametrize("has_crcs", [True, False])
def test_the_options_of_dcp(tmp_path, has_crcs):
    generator = np.random.RandomState(3)
    weights = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(3).to(torch.float8_e4m3fn)}
    state = {"model": weights, "old": generator.get_state(), "new": generator.get_state(legacy=False)}
    torch.serialization.set_crc32_options(has_crcs)
    try:
        save_alone({**state, "args": argparse.Namespace()}, tmp_path, single_file_per_rank=False, thread_count=2)
    finally:
        torch.serialization.set_crc32_options(True)
    read, expected = read_state_dict(tmp_path), generator.rand()
    assert_same(read["model"], weights)
    for key in ("old", "new"):
        generator.set_state(read[key])
        assert generator.rand() == expected
    with pytest.raises(ValueError, match="distcp: It holds more than tensors"):
        read["args"]["rate"]


def test_what_dcp_cannot_load_either(tmp_path):
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    save_alone({"a": torch.ones(3)}, tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    with pytest.raises(dcp.CheckpointException), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load({"a": torch.ones(3)}, checkpoint_id=tmp_path, no_dist=True)
    refused(tmp_path, ".metadata", "SerializationFormat.SAFETENSORS")


def dcp_without_collectives(folder):
    job = Job(make_accelerator("fsdp2"))
    accelerator, rank = job.accelerator, job.accelerator.process_index
    expected = accelerator.get_state_dict(job.model, all_processes=True)
    for has_crcs in (False, True):
        torch.serialization.set_crc32_options(has_crcs)
        own = {"seed": rank, "generator": torch.full((3,), rank), "buffer": torch.ones(rank + 1)}
        saved = {"model": get_model_state_dict(job.model), "step": 3, "own": own, f"only_{rank}": rank}
        dcp.save(saved, checkpoint_id=(path := folder / str(has_crcs)), use_collectives=False)
        state = read_state_dict(path, form="full")
        for key, entry in state.pop("own").items():
            with pytest.raises(ValueError, match=f"each saved a different 'own.{key}'"):
                copy.deepcopy(entry)
        assert_same(state, {"model": expected, "step": 3, "only_0": 0, "only_1": 1})

    change_files(os.remove, path / "__1.metadata")
    refused(path, "__1.metadata", "missing")
    change_files(os.remove, path / "__1_0.distcp")
    refused(path, "do not add up")


def dcp_with_a_flattened_optimizer(folder):
    job = Job(make_accelerator("fsdp2"), dropout=0.0)
    job.train(STEPS)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optimizer = get_state_dict(job.model, job.optimizer.optimizer, options=options)
    rest = {"scheduler": job.scheduler.state_dict(), "progress": job.progress.state_dict()}
    dcp.save({"model": model, "optimizer": optimizer, **rest}, checkpoint_id=folder)

    job, state = Job(make_accelerator("ddp"), seed=1, dropout=0.0), read_state_dict(folder)
    job.accelerator.load_from_state_dict(state, {**job.targets, "rng": None})
    assert_same(job.train(STEPS), PlainJob().train(2 * STEPS)[STEPS:], **ROUNDING)
    state["optimizer"]["param_groups.head.bias.lr"] = 1.0
    with pytest.raises(ValueError, match="grouped differently"):
        job.accelerator.load_from_state_dict(state["optimizer"], job.optimizer)


def save_by_rank(folder):
    for writer in ("fsdp2", "fsdp1", "hsdp"):
        job = Case(writer, "").job()
        job.train(STEPS)
        accelerator, plugin = job.accelerator, job.accelerator.state.fsdp_plugin
        with without_offloading():
            save_fsdp_model(plugin, accelerator, job.model, folder / writer, use_dcp=False)
            save_fsdp_optimizer(plugin, accelerator, job.optimizer, job.model, folder / writer, use_dcp=False)


def save_on_two_nodes(folder):
    def new_job(seed):
        options = ProjectConfiguration(save_on_each_node=True)
        accelerator = make_accelerator("ddp", project_config=options)
        # Each process is a node, with a disk of its own.
        accelerator.state.local_process_index = PartialState().local_process_index = 0
        job = Job(accelerator, seed)
        job.scheduler.split_batches = False
        return job

    job = new_job(0)
    path = folder / f"node{job.accelerator.process_index}"
    torch.manual_seed(job.accelerator.process_index)
    job.train(STEPS)
    job.accelerator.save_state(path)
    assert len(list(path.glob("random_states_*"))) == 1 and (path / "model.safetensors").exists()
    expected = job.train(STEPS)
    resumed = new_job(1)
    result, cautions = warnings_of(resumed.accelerator.load_from_state_dict, read_state_dict(path))
    assert not result.skipped_keys and not cautions
    assert resumed.train(STEPS) == expected


def save_with_a_foreign_object(folder):
    def new_job(seed):
        job = Job(make_accelerator("ddp"), seed)
        job.accelerator.register_for_checkpointing(Box(args=argparse.Namespace(seed=seed)))
        return job

    job = new_job(0)
    job.train(STEPS)
    save_state(job, folder)
    expected = job.accelerator.get_state_dict(job.model, all_processes=True)
    job, state = new_job(1), read_state_dict(folder)
    load = job.accelerator.load_from_state_dict
    for strict in (True, False):
        assert_raises_everywhere(ValueError, "custom_checkpoint_1.pkl.*argparse.Namespace", load, state, strict=strict)
    load(state, {"models": [job.model], "optimizers": [job.optimizer]})
    assert_same(job.accelerator.get_state_dict(job.model, all_processes=True), expected)

    result, cautions = warnings_of(load, {**state["custom"][1], "step": 1}, {"args": None, "step": 0})
    assert result.skipped_keys == ["args"] and "argparse.Namespace" in cautions

    # What is missing is not blamed on the optimizer.
    message = assert_raises_everywhere(
        ValueError,
        "The state is a dict with the keys 'models', 'optimizers'",
        load,
        state,
        {"model": job.model, "optimizers": [job.optimizer]},
    )
    assert "FSDP" not in message


def save_with_deepspeed(folder):
    for engine in ("zero2", "zero3"):
        job = Job(make_accelerator(engine), dropout=0.0)
        job.train(STEPS)
        client_state = {"epoch": 2, "args": argparse.Namespace()}
        job.model.save_checkpoint(
            folder / engine, "best", client_state, save_latest=False, exclude_frozen_parameters=True
        )
        expected = job.accelerator.get_state_dict(job.model, all_processes=True, trainable_only=True)
        refused(folder / engine, "best", "pass one")
        state = read_state_dict(folder / engine / "best")
        assert state["client_state"].keys() == client_state.keys() and state["client_state"]["epoch"] == 2
        job = Job(make_accelerator("ddp"), seed=1)
        result, _ = warnings_of(job.accelerator.load_from_state_dict, state, trainable_only=True)
        assert "client_state" in result.skipped_keys
        assert_same(job.accelerator.get_state_dict(job.model, all_processes=True, trainable_only=True), expected)

    # DeepSpeed 0.18.4 leaves such a folder at stage 0 in bf16.
    job = Job(make_accelerator("zero1", "bf16"))
    job.train(1)
    job.model.save_checkpoint(folder / "bare")
    expected = {name: tensor.clone() for name, tensor in job.model.module.state_dict().items()}
    change_files(lambda: [path.unlink() for path in folder.glob("bare/*/*optim_states.pt")])
    assert_loads_without_optimizer(folder / "bare", expected)


def assert_loads_without_optimizer(folder, expected):
    job, state = Job(make_accelerator("ddp"), seed=1), read_state_dict(folder)
    load = job.accelerator.load_from_state_dict
    assert_raises_everywhere(ValueError, "optimizers/0: Cannot read the optimizer in .*never written", load, state)
    result, cautions = warnings_of(load, state, strict=False)
    assert "optimizers/0" in result.skipped_keys and "never written" in cautions
    for name, tensor in job.accelerator.get_state_dict(job.model, all_processes=True).items():
        assert torch.equal(tensor, expected[name].to(tensor)), name


class SaveOptionsTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    def test_save_on_each_node(self):
        launch(save_on_two_nodes, 2, self.folder)

    @slow
    def test_dcp_without_collectives(self):
        launch(dcp_without_collectives, 2, self.folder)

    @slow
    def test_dcp_with_a_flattened_optimizer(self):
        launch(dcp_with_a_flattened_optimizer, 2, self.folder)

    @slow
    def test_a_custom_object_that_cannot_be_read(self):
        launch(save_with_a_foreign_object, 2, self.folder)

    @slow
    @require_deepspeed
    def test_the_options_of_deepspeed(self):
        launch(save_with_deepspeed, 2, self.folder)

    @slow
    def test_fsdp_without_dcp(self):
        launch(save_by_rank, 4, self.folder)
        plain = PlainJob()
        plain.train(STEPS)
        for writer in ("fsdp2", "fsdp1", "hsdp"):
            state = read_state_dict(self.folder / writer, form="full")
            assert_same(state["models"][0], plain.model_state(), **ROUNDING)
            assert_same(state["optimizers"][0]["state"], plain.optimizer_state()["state"], **ROUNDING)
        for writer in ("fsdp2", "fsdp1"):
            for rank, why in [(3, "Is a process's file missing"), (1, "rank1.bin: it is missing")]:
                (self.folder / writer / f"pytorch_model_fsdp_0_rank{rank}.bin").unlink()
                with pytest.raises(DamagedCheckpointError, match=why):
                    read_state_dict(self.folder / writer)
