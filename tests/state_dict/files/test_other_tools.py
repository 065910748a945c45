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
"""The folders of `save_state`, DeepSpeed and `torch.distributed.checkpoint`."""

import copy
import os
import pickle
import re
import shutil
import subprocess
import sys
import unittest
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader

from accelerate.test_utils.testing import slow
from accelerate.utils import read_state_dict, write_state_dict

from ..engines.deepspeed import parallel_jobs as split
from ..engines.deepspeed.setups import ALL_SETUPS, build_op, engine_counters
from ..engines.splitting import Run, language_model
from ..harness import (
    ROUNDING,
    AnonymousPeak,
    Job,
    PlainJob,
    assert_same,
    launch,
    make_accelerator,
    require_deepspeed,
    require_peak_memory,
    require_transformers,
    temporary_folder,
    tiered,
)
from .other_tools import STEPS, Case, assert_opens, resume, save_state, write
from .saves import MakesAFolder, refused


def cases(*pairs):
    return [Case(*pair.split()) for pair in pairs]


# How many processes write, how many read, and each writer with its reader.
MOVES = {
    "one_of_each_format": (3, 2, cases("zero3_bf16 fsdp2", "fsdp2 zero2")),
    "one_process": (1, 2, cases("single zero3", "single_bf16 fsdp2")),
    "ddp_and_fsdp": (
        2,
        3,
        cases("ddp fsdp2", "ddp_bf16 zero3", "ddp_fp16 fsdp1", "fsdp1 zero3", "fsdp1_bf16 fsdp2", "fsdp1_flat ddp")
        + cases("fsdp1_full zero2", "fsdp1_full_bf16 ddp", "fsdp2_bf16 zero1", "fsdp2_full fsdp1")
        + cases("fsdp2_full_bf16 zero0"),
    ),
    "zero": (
        3,
        2,
        cases("zero0 fsdp2", "zero0_bf16 zero3", "zero1 fsdp1", "zero1_bf16 ddp", "zero1_fp32_gradients fsdp2")
        + cases("zero2 zero3", "zero2_bf16 fsdp1", "zero2_fp16 ddp", "zero2_round_robin fsdp2", "zero2_aligned zero0")
        + cases("zero3 fsdp1", "zero3_sub_groups zero1", "zero3_fp16 fsdp2"),
    ),
}


def resume_in_place(writers, folder):
    """With dropout, so that the generators count, and with all else that an engine keeps."""
    for writer in writers:
        job = Case(writer, "").job(dropout=0.1)
        job.train(STEPS)
        save_state(job, folder / writer)
        expected = job.train(STEPS)
        resumed = Case(writer, "").job(seed=1, dropout=0.1)
        resumed.accelerator.load_from_state_dict(read_state_dict(folder / writer))
        assert resumed.train(STEPS) == expected, writer
        if writer in ALL_SETUPS:
            assert engine_counters(resumed.model)[:3] == engine_counters(job.model)[:3]


def skips_what_a_folder_cannot_have(folder):
    def job(engine, seed):
        job = Job(make_accelerator(engine), seed, dropout=0.0)
        job.accelerator.prepare(DataLoader(range(8)))
        return job

    saved = job("zero2", 0)
    saved.model.save_checkpoint(folder / "deepspeed")
    saved.train(STEPS)
    saved.model.save_checkpoint(folder / "deepspeed")
    save_state(saved, folder / "state")
    expected = saved.accelerator.get_state_dict(all_processes=True)
    for path, skipped in {
        "state": ["dataloaders/0"],
        "deepspeed": ["schedulers/0", "dataloaders/0", "custom/0", "rng", "step"],
        f"deepspeed/global_step{STEPS}": ["schedulers/0", "dataloaders/0", "custom/0", "rng", "step"],
    }.items():
        accelerator = job("ddp", 1).accelerator
        with pytest.warns(UserWarning, match="dataloaders/0: was skipped"):
            assert accelerator.load_from_state_dict(read_state_dict(folder / path)).skipped_keys == skipped
        loaded = accelerator.get_state_dict(all_processes=True)
        assert_same(loaded["models"], expected["models"])
        assert_same(loaded["optimizers"][0]["state"], expected["optimizers"][0]["state"])

    # What the folder could have had is not excused.
    accelerator.register_for_checkpointing(saved.progress)
    with pytest.raises(ValueError, match="custom/1: is missing"):
        accelerator.load_from_state_dict(read_state_dict(folder / "state"))
    # This scheduler ticks once for each process, and the saved one ticked once.
    other = job("ddp", 1)
    other.scheduler.split_batches = False
    with pytest.warns(UserWarning, match="ticked 1 times"):
        other.accelerator.load_from_state_dict(read_state_dict(folder / "state"))


def save_twice(writers, folder):
    for writer in writers:
        job = Case(writer, "").job()
        for name in ("old", "new"):
            job.train(1)
            save_state(job, folder / writer / name)


def save_with_dcp(folder):
    job = Job(make_accelerator("fsdp2"), dropout=0.0)
    job.train(STEPS)
    model, optimizer = get_state_dict(job.model, job.optimizer.optimizer)
    rest = {"scheduler": job.scheduler.state_dict(), "progress": job.progress.state_dict()}
    dcp.save({"app": {"model": model, "optimizer": optimizer, **rest}}, checkpoint_id=folder / "torch")
    dcp.save(
        job.accelerator.get_state_dict({**job.targets, "rng": None}, form="sharded"), checkpoint_id=folder / "ours"
    )


def resume_from_dcp(folder):
    losses = []
    for state in (read_state_dict(folder / "torch")["app"], read_state_dict(folder / "ours")):
        job = Job(make_accelerator("zero3"), seed=1, dropout=0.0)
        job.accelerator.load_from_state_dict(state, {**job.targets, "rng": None})
        losses.append(job.train(STEPS))
    return losses


def load_large(writer, folder):
    def prepared(engine):
        accelerator = make_accelerator(engine)
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)))
        return accelerator, accelerator.prepare(model, torch.optim.SGD(model.parameters()))[0]

    def rows(accelerator, model):
        return [tensor[::512].clone() for tensor in accelerator.get_state_dict(model, all_processes=True).values()]

    accelerator, model = prepared(writer)
    accelerator.save_state(folder)
    expected = rows(accelerator, model)
    accelerator, model = prepared("fsdp2")
    peak = AnonymousPeak()
    accelerator.load_from_state_dict(read_state_dict(folder)["models"][0], model)
    assert peak.rise() < 96 << 20
    assert_same(rows(accelerator, model), expected)


def save_split_models(folder):
    def auto_ep():
        options = {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}
        plain = language_model("experts", 0)
        accelerator = make_accelerator("zero3", deepspeed={"expert_parallel": options})
        return Run(*accelerator.prepare(plain.model, plain.optimizer), plain.loss, accelerator)

    for name, make in {
        "auto_ep": auto_ep,
        "moe": lambda: split.moe(split.mixture(0), "zero2", 2),
        "one_stage": lambda: split.Pipeline(split.layers(0), "zero1", 1),
        "two_stages": lambda: split.Pipeline(split.layers(0), "zero0", 2),
        "auto_tp": lambda: split.auto_tp(split.UNEVEN(0), "zero2"),
    }.items():
        run = make()
        run.accelerator.save_state(folder / name)
        run.accelerator.wait_for_everyone()
        refused(folder / name, "_states.pt", "was split into")


def save_with_muon(folder):
    for engine in ("zero2", "zero3"):
        run = split.muon(split.with_muon(0), engine)
        run.train(0)
        run.model.save_checkpoint(folder / engine)
        expected = run.accelerator.get_state_dict(run.targets, all_processes=True)
        state = read_state_dict(folder / engine, form="full")
        assert_same(state["models"], [expected["model"]])
        if engine == "zero3":
            assert_same(state["optimizers"][0]["state"], expected["optimizer"]["state"])
        else:
            # Below stage 3, a process has the whole momentum of each matrix that touches its partition.
            with pytest.raises(ValueError, match="optim_states.pt: its 'momentum_buffer'"):
                state["optimizers"][0]["state"]


def test_a_plain_job_in_dcp(tmp_path):
    """The format turns the keys of an optimizer's state and of a scheduler's milestones into strings."""
    job = PlainJob()
    job.train(2)
    state = {
        "model": job.model_state(),
        "optimizer": job.optimizer.state_dict(),
        "fresh": PlainJob().optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(job.optimizer, [3, 30]).state_dict(),
        "odd": [torch.empty(0, 3), torch.arange(6.0).view(2, 3).T, {"half": torch.ones(3, dtype=torch.bfloat16)}],
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    for form in (None, "full"):
        assert_same(read_state_dict(tmp_path, form=form), state)

    metadata, (data,) = tmp_path / ".metadata", tmp_path.glob("*.distcp")
    original = metadata.read_bytes()
    os.truncate(data, data.stat().st_size - 1)
    refused(tmp_path, data, "damaged")
    data.unlink()
    refused(tmp_path, data, "missing")
    metadata.write_bytes(original.replace(b"__0_0.distcp", b"../00.distcp"))
    refused(tmp_path, metadata, "outside its folder")
    metadata.write_bytes(original.replace(b"1.0.0", b"2.0.0"))
    refused(tmp_path, metadata, "version 2.0.0")
    metadata.write_bytes(original[:-9])
    refused(tmp_path, metadata)
    metadata.write_bytes(pickle.dumps(MakesAFolder(str(tmp_path / "made"))))
    refused(tmp_path, metadata, "mkdir")
    metadata.unlink()
    data.touch()
    refused(tmp_path, metadata, "missing")
    assert not (tmp_path / "made").exists()


def test_no_code_runs_from_a_value(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"value": MakesAFolder(str(tmp_path / "made"))}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    with pytest.raises(ValueError, match="(?s).distcp.*mkdir"):
        copy.deepcopy(read_state_dict(tmp_path / "dcp"))
    torch.save(MakesAFolder(str(tmp_path / "made")), tmp_path / "mp_rank_00_model_states.pt")
    refused(tmp_path, "mp_rank_00_model_states.pt", "mkdir")
    torch.save(MakesAFolder(str(tmp_path / "made")), tmp_path / "optimizer.bin")
    with pytest.raises(ValueError, match="(?s)optimizer.bin.*mkdir"):
        copy.deepcopy(read_state_dict(tmp_path))
    assert not (tmp_path / "made").exists()


def test_masters_that_round_alike_keep_their_numbers(tmp_path):
    """Without ZeRO, DeepSpeed does not name its masters, and two norms may both be all ones in bf16."""
    masters = [torch.full((3,), value) for value in (1.001, 1.002, 5.0)]
    module = {name: master.bfloat16() for name, master in zip("abc", masters)}
    inner = {"state": {}, "param_groups": [{"lr": 0.1, "params": [0, 1, 2]}]}
    saved = dict.fromkeys(["global_steps", "global_samples", "skipped_steps", "dp_world_size", "mp_world_size"], 1)
    saved |= {"module": module, "lr_scheduler": None, "ds_version": "0.20.3"}
    saved["optimizer"] = {"optimizer_state_dict": inner, "fp32_groups": [masters]}
    torch.save(saved, tmp_path / "mp_rank_00_model_states.pt")
    state = read_state_dict(tmp_path, form="full")
    assert_same(state["models"][0], {**module, "c": masters[2]})
    assert_same(state["optimizers"][0]["master_weights"], {0: masters[0], 1: masters[1]})


@require_deepspeed
class OtherToolsTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    @tiered(MOVES, quick=["one_of_each_format"])
    def test_resumes_on_another_setup(self, name):
        writers, readers, cases = MOVES[name]
        launch(write, writers, cases, self.folder)
        for case in cases:
            with self.subTest(case.writer):
                assert_opens(case, self.folder)
        launch(resume, readers, cases, self.folder)

    @slow
    def test_resumes_exactly_on_the_same_setup(self):
        writers = ["ddp_fp16", "zero0_fp16", "zero3_fp16", "zero2_torch_from_config", "zero2_torch_hidden_scheduler"]
        launch(resume_in_place, 2, writers, self.folder)

    @slow
    def test_fused_optimizers(self):
        build_op("FusedAdam")
        fused = cases("zero0_fused ddp", "zero0_fused_bf16 ddp", "zero3_from_config ddp")
        launch(write, 2, fused, self.folder)
        for case in fused:
            assert_opens(case, self.folder)

    @slow
    def test_what_a_folder_cannot_have_is_skipped(self):
        launch(skips_what_a_folder_cannot_have, 2, self.folder)

    @slow
    def test_dcp_resumes_on_another_setup(self):
        launch(save_with_dcp, 2, self.folder)
        expected = PlainJob().train(2 * STEPS)[STEPS:]
        assert_same(launch(resume_from_dcp, 3, self.folder)[0], [expected] * 2, **ROUNDING)

    @tiered(["zero3", "fsdp2"], quick=[])
    @require_peak_memory
    def test_no_process_holds_the_whole(self, writer):
        launch(load_large, 2, writer, self.folder)

    @slow
    @require_transformers
    def test_split_models_are_refused(self):
        launch(save_split_models, 2, self.folder)

    @slow
    def test_muon(self):
        launch(save_with_muon, 2, self.folder)

    @slow
    def test_damaged_folders(self):
        files = {
            "ddp": ["random_states_0.pkl"],
            "fsdp2": ["random_states_2.pkl", "optimizer_0/__2_0.distcp", "pytorch_model_fsdp_0/.metadata"],
            "zero2": ["mp_rank_00_model_states.pt", "zero_pp_rank_1_mp_rank_00_optim_states.pt"],
            "zero2_sgd": ["mp_rank_00_model_states.pt", "zero_pp_rank_1_mp_rank_00_optim_states.pt"],
            "zero3": ["zero_pp_rank_1_mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"],
        }
        launch(save_twice, 3, list(files), self.folder)
        for writer, name in ((writer, name) for writer in files for name in files[writer]):
            with self.subTest(f"{writer} {name}"):
                inner = Path("pytorch_model" if writer.startswith("zero") else "", name)
                old, new = (self.folder / writer / step for step in ("old", "new"))
                kept = (new / inner).read_bytes()
                (new / inner).unlink()
                refused(new, inner, "missing")
                (new / inner).write_bytes(kept[: len(kept) // 2])
                refused(new, inner)
                if inner.name != ".metadata":
                    shutil.copy(old / inner, new / inner)
                    with pytest.raises(ValueError, match=f"{re.escape(inner.name)}.*mixed from different saves"):
                        read_state_dict(new)
                (new / inner).write_bytes(kept)
                read_state_dict(new)

        # The first process's file has a single step count, which proves nothing.
        shutil.copy(*(self.folder / "fsdp2" / step / "optimizer_0" / "__0_0.distcp" for step in ("old", "new")))
        with pytest.warns(UserWarning, match="__0_0.distcp: it is of step 1"):
            read_state_dict(self.folder / "fsdp2" / "new")

        # What a kill leaves between the model's files and the optimizer's.
        old, new = (self.folder / "zero3" / step / "pytorch_model" for step in ("old", "new"))
        for path in new.glob("*model_states.pt"):
            shutil.copy(path, old)
        with pytest.warns(UserWarning, match="optim_states.pt: it is of step 1 and .*model_states.pt of step 2"):
            read_state_dict(old)
        # Without its generators, it is still not a bare DeepSpeed folder, whose scheduler a load would skip.
        for path in new.parent.glob("random_states_*"):
            path.unlink()
        assert read_state_dict(new.parent)["schedulers"][0]["last_epoch"] == 2

        folder = self.folder / "zero2" / "new"
        (folder / "pytorch_model" / "._mp_rank_00_model_states.pt").touch()
        state = read_state_dict(folder)
        write_state_dict(state, self.folder / "ours")
        assert_same(read_state_dict(self.folder / "ours"), read_state_dict(folder, form="full"))
        torch.save(state, self.folder / "whole.pt")
        assert_same(torch.load(self.folder / "whole.pt"), read_state_dict(folder, form="full"))
        shutil.copy(self.folder / "ddp" / "new" / "optimizer.bin", folder)
        refused(folder, "optimizer.bin", "mixed from different saves")
        (folder / "optimizer.bin").unlink()
        model = folder / "pytorch_model" / "mp_rank_00_model_states.pt"
        torch.save({**torch.load(model), "ds_version": "1.0.0"}, model)
        refused(folder, model, "version 1.0.0")

        program = (
            "import sys; sys.modules['deepspeed'] = None; from accelerate.utils import read_state_dict; "
            "assert read_state_dict(sys.argv[1], form='full')['models'][0]['embed.weight'].shape == (11, 7)"
        )
        subprocess.run([sys.executable, "-c", program, self.folder / "zero3" / "new"], check=True)
