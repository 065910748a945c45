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
"""`read_state_dict`: each kind of file, and what it says to those that are damaged or of another kind."""

import errno
import json
import os
import pickle
import re
import shutil
import sys
import unittest
from pathlib import Path

import psutil
import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file, save_file

from accelerate.state_dict.files import job as this_job
from accelerate.state_dict.files import pickles, write
from accelerate.test_utils.testing import slow
from accelerate.utils import (
    DamagedCheckpointError,
    compare_versions,
    flatten_state_dict,
    read_state_dict,
    unflatten_state_dict,
    write_state_dict,
)

from ..checks import warnings_of
from ..harness import (
    ROUNDING,
    AnonymousPeak,
    HostPeak,
    Job,
    PlainJob,
    assert_same,
    launch,
    make_accelerator,
    require_peak_memory,
    require_transformers,
    temporary_folder,
    tiered,
)
from .saves import MakesAFolder, files_in, refused, steps, write_all


INDEX = "model.safetensors.index.json"
WEIGHTS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(3, dtype=torch.bfloat16), "c": torch.tensor(4)}


def write_index(folder, files):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.fixture
def hub(tmp_path):
    (folder := tmp_path / "hub").mkdir()
    save_file({"a": WEIGHTS["a"]}, folder / "1.safetensors")
    save_file({key: WEIGHTS[key] for key in "bc"}, folder / "2.safetensors")
    write_index(folder, {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"})
    return folder


def test_single_files(tmp_path):
    step, path = steps()[0], tmp_path / "file"
    torch.save(step.full, path)
    assert_same(read_state_dict(path), step.full)
    torch.save(step.full, path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        # Newer releases of torch open their format from before 1.6 only if the caller trusts the file.
        refused(path, path, "zipfile")
    else:
        assert_same(read_state_dict(path), step.full)
    tensors, metadata = flatten_state_dict(step.full)
    save_file(tensors, path, metadata)
    assert_same(read_state_dict(str(path)), step.full)
    save_file(WEIGHTS, path)
    read_state_dict(path)["a"].zero_()
    assert_same(read_state_dict(path), WEIGHTS)


def test_the_full_form_of_a_sharded_save(tmp_path):
    step = steps()[0]
    write_all(step, tmp_path / "folder")
    lazy = read_state_dict(tmp_path / "folder")
    assert lazy.keys() == step.full.keys() and lazy["step"] == 0
    assert_same(lazy["model"]["embed.weight"].full_tensor(), step.full["model"]["embed.weight"])
    write_state_dict(lazy, tmp_path / "converted")
    assert_same(unflatten_state_dict(*flatten_state_dict(lazy)), step.full)
    torch.save(step.sharded, tmp_path / "list.pt")
    for name in ("folder", "converted", "list.pt"):
        state = read_state_dict(tmp_path / name, form="full")
        assert_same(state, step.full)
        assert state["model"]["head.weight"] is state["model"]["embed.weight"]
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in state["model"].values())
    with pytest.raises(ValueError, match="00000-of-00002.*lacks the dict of process 1"):
        read_state_dict(files_in(tmp_path / "folder")[0], form="full")
    with pytest.raises(ValueError, match="`form` must be"):
        read_state_dict(tmp_path / "folder", form="sharded")


def test_where_nothing_was_saved(tmp_path, monkeypatch, caplog):
    (tmp_path / "logs").mkdir()
    for name in ("notes.txt", "logs/events.out.tfevents.1.host"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    for name in (".", "absent/run"):
        with pytest.raises(FileNotFoundError, match=re.escape(str(tmp_path / name))):
            read_state_dict(name)
        assert f"Nothing has been saved yet in {tmp_path / name}." in caplog.text
    write_state_dict(steps()[0].sharded[0], tmp_path)
    with pytest.raises(FileNotFoundError, match=r"lacks state-\*-\w+-00001-of-00002"):
        read_state_dict(tmp_path)


def test_what_is_no_fresh_start(tmp_path, monkeypatch):
    # Processes that do not share a disk.
    for step in steps()[:2]:
        write_state_dict(step.sharded[0], tmp_path / "own disk")
    refused(tmp_path / "own disk", "had saved or resumed before", "share this folder")

    # A copy that was cut short, of the first save after a resume.
    this_job.note_progress()
    write_all(steps()[1], tmp_path / "copy")
    for pattern in ("*-00001-of-*", "state-was-saved"):
        for file in (tmp_path / "copy").glob(pattern):
            file.unlink()
    refused(tmp_path / "copy", "lacks", "00001-of-00002", "cut short")

    write_state_dict({"step": 1}, tmp_path / "deep/epoch_1/last")
    refused(tmp_path / "deep", "folders of their own", "epoch_1/last")
    for number, inner in enumerate(["v1.out", ".hidden", "wandb/run/files"]):
        write_state_dict({"step": 1}, tmp_path / str(number) / inner)
        refused(tmp_path / str(number), "folders of their own", inner)
    (tmp_path / "version 1").mkdir()
    for number in (1, 2):
        (tmp_path / f"version 1/state-{number:08}-{number:016}-00000-of-00004.safetensors").touch()
    refused(tmp_path / "version 1", "had saved or resumed before")
    (tmp_path / "packed").mkdir()
    (tmp_path / "packed/checkpoint.tar.gz").touch()
    refused(tmp_path / "packed", "checkpoint.tar.gz")

    (tmp_path / "gone").mkdir()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Cannot read run") as raised:
        patch.chdir(tmp_path / "gone")
        (tmp_path / "gone").rmdir()
        read_state_dict("run")
    assert not isinstance(raised.value, FileNotFoundError)

    (tmp_path / "mount").symlink_to(tmp_path / "absent")
    for path in (tmp_path / "mount", tmp_path / "mount/run"):
        for call in (read_state_dict, lambda path: write_state_dict({"step": 1}, path)):
            with pytest.raises(OSError, match="mounted") as raised:
                call(path)
            assert type(raised.value) is OSError


@pytest.mark.parametrize("function", ["stat", "listdir"])
def test_an_error_of_the_storage_is_neither_absence_nor_damage(tmp_path, monkeypatch, function):
    def fail(path):
        raise OSError(errno.EIO, "Input/output error", str(path))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, function, fail)
        read_state_dict(tmp_path)


def test_a_folder_of_steps_reads_as_its_newest_complete_save(tmp_path):
    write_state_dict({"step": 0}, tmp_path)
    for step in (9, 100):
        write_state_dict({"step": step}, tmp_path / f"step_{step}")
    (tmp_path / "step_0100").mkdir()
    write_state_dict(steps()[0].sharded[0], tmp_path / "step_200")
    refused(tmp_path, "a save of its own", "step_100")
    for file in tmp_path.glob("state-*"):
        file.unlink()
    assert read_state_dict(tmp_path) == {"step": 100}
    (tmp_path / "step_200/optimizer.bin").touch()
    refused(tmp_path, "step_200")
    shutil.rmtree(tmp_path / "step_200")
    for file in tmp_path.glob("step_100/*.safetensors*"):
        file.unlink()
    refused(tmp_path, "step_100", "has had a complete save")


def test_a_copy_without_the_empty_files_is_read_and_kept(tmp_path):
    write_all(steps()[0], tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("*.done", "state-was-saved"))
    write_state_dict(steps()[1].sharded[0], tmp_path / "b")
    assert_same(read_state_dict(tmp_path / "b", form="full"), steps()[0].full)


def test_a_lost_or_exchanged_file_of_ours(tmp_path):
    write_all(steps()[0], tmp_path / "a")
    write_all(steps()[1], tmp_path / "b")
    (kept, lost), (_, stranger) = files_in(tmp_path / "a"), files_in(tmp_path / "b")
    lost.unlink()
    refused(tmp_path / "a", lost, "missing")
    shutil.copy(stranger, tmp_path / "a")
    refused(tmp_path / "a", lost, "missing")
    for source in (stranger, kept):
        shutil.copy(source, lost)
        refused(tmp_path / "a", lost, "mixed from different saves")
    for file in (tmp_path / "b").glob("*.safetensors*"):
        file.unlink()
    refused(tmp_path / "b", "its files are gone")


@pytest.mark.parametrize("kind", ["ours", "hub", "torch"])
def test_a_file_that_is_cut_short(tmp_path, hub, kind):
    write_all(steps()[0], tmp_path / "ours")
    torch.save(steps()[0].full, tmp_path / "torch")
    file = {"ours": files_in(tmp_path / "ours")[1], "hub": hub / "2.safetensors", "torch": tmp_path / "torch"}[kind]
    for size in (file.stat().st_size - 1, file.stat().st_size // 2, 20, 4, 0):
        os.truncate(file, size)
        refused(tmp_path / kind, "Cannot read", file)


def test_a_newer_version_of_our_files(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "FILE_VERSION", 3)
    write_state_dict({"step": 1}, tmp_path)
    with pytest.raises(ValueError, match=f"{files_in(tmp_path)[0]}.*format version 3") as raised:
        read_state_dict(tmp_path)
    assert not isinstance(raised.value, DamagedCheckpointError)


def test_no_code_runs(tmp_path):
    torch.save(MakesAFolder(str(tmp_path / "made")), tmp_path / "file.pt")
    refused(tmp_path / "file.pt", "file.pt", "weights_only=False")
    assert not (tmp_path / "made").exists()


def test_a_pickle_needs_trust_before_torch_2_10(tmp_path, monkeypatch):
    monkeypatch.setattr(
        pickles, "is_torch_version", lambda sign, version: compare_versions(Version("2.9"), sign, version)
    )
    torch.save({**WEIGHTS, "path": Path("a")}, tmp_path / "file.pt")
    refused(tmp_path / "file.pt", "before torch 2.10", "weights_only=False")
    assert_same(read_state_dict(tmp_path / "file.pt", weights_only=False), {**WEIGHTS, "path": Path("a")})
    write_state_dict(WEIGHTS, tmp_path / "ours")
    assert_same(read_state_dict(tmp_path / "ours"), WEIGHTS)


@unittest.skipUnless(sys.platform == "linux", "test requires sparse files and Linux's rules for mappings")
def test_a_file_that_is_larger_than_the_memory(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    entries = {"small": (0, 16), "large": (16, size)}
    header = json.dumps(
        {n: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for n, (a, b) in entries.items()}
    )
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode() + bytes(range(16)))
        file.truncate(8 + len(header) + size)
    state = read_state_dict(tmp_path)
    assert state["small"].tolist() == list(range(16)) and state["large"][-1].add_(1) == 1


def test_hub_folders(tmp_path, hub):
    assert_same(read_state_dict(hub), WEIGHTS)
    # What the `Trainer` uploads of a DeepSpeed checkpoint.
    for folder in (hub, tmp_path):
        (folder / "latest").write_text("global_step5")
    assert_same(read_state_dict(hub), WEIGHTS)
    refused(tmp_path, "latest", "global_step5", "missing")
    # As in the Hub's cache.
    (cache := tmp_path / "cache").mkdir()
    for file in hub.iterdir():
        (cache / file.name).symlink_to(file)
    assert_same(read_state_dict(cache), WEIGHTS)

    save_file({"z": torch.ones(1)}, hub / "model.safetensors")
    refused(hub, "model.safetensors", INDEX, "different saves")
    assert_same(read_state_dict(hub / INDEX), WEIGHTS)
    for name in ("1.safetensors", "2.safetensors"):
        (hub / name).unlink()
    assert list(read_state_dict(hub)) == ["z"]
    refused(cache, "1.safetensors", "missing")


def test_variants(hub):
    index = (hub / INDEX).read_text()
    (hub / INDEX).unlink()
    # As transformers and diffusers name it now, and as diffusers did.
    for name in ("model.safetensors.index.fp16.json", "diffusion_pytorch_model.safetensors.fp16.index.json"):
        (hub / name).write_text(index)
        for path in (hub, hub / name):
            assert_same(read_state_dict(path), WEIGHTS)
        save_file({"z": torch.ones(1)}, hub / "model.ema.safetensors")
        refused(hub, "several variants", "model.ema.safetensors")
        refused(hub, name)
        for file in (name, "model.ema.safetensors"):
            (hub / file).unlink()
    # The usual weights go first, and need no index.
    save_file(WEIGHTS, hub / "model.fp16.safetensors")
    torch.save({"z": torch.ones(1)}, hub / "diffusion_pytorch_model.bin")
    (hub / "diffusion_pytorch_model.bin.index.json").write_text("{")
    assert list(read_state_dict(hub)) == ["z"]
    (hub / "diffusion_pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(hub, "diffusion_pytorch_model.bin", "git lfs pull")


def test_damaged_hub_folders(tmp_path, hub):
    save_file(WEIGHTS, tmp_path / "outside.safetensors")
    for name in ("../outside.safetensors", str(tmp_path / "outside.safetensors")):
        write_index(hub, dict.fromkeys(WEIGHTS, name))
        refused(hub, INDEX, name, "outside its folder")
    os.mkfifo(hub / "pipe")
    for name in ("3.safetensors", "pipe", ""):
        write_index(hub, {"a": name})
        refused(hub, hub / INDEX, f"lists {name!r}", "missing, or is not a file")
    for files in ({"a": "2.safetensors"}, {"a": "1.safetensors", "b": "2.safetensors"}):
        write_index(hub, files)
        refused(hub, "2.safetensors", "mixed from different saves")
    for text in ("", '{"weight_map": {"a": "1.saf', "[]", '{"weight_map": {}}', '{"weight_map": {"a": 1}}'):
        (hub / INDEX).write_text(text)
        refused(hub, INDEX, "damaged")
    (hub / INDEX).unlink()
    refused(hub, "1.safetensors", "no save, index")


def test_a_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(ValueError, match="lost a slash"):
        write_state_dict({"step": 1}, Path("memory://run"))
    write_state_dict({"step": 1}, "~/run")
    assert os.listdir() == ["home"] and read_state_dict("~/run") == {"step": 1}


def test_a_write_that_interrupts_another(tmp_path, monkeypatch):
    write_state_dict({"step": 1}, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="signal handler"):
        patch.setattr(os, "fsync", lambda _: write_state_dict({"step": 3}, tmp_path))
        write_state_dict({"step": 2}, tmp_path)
    assert read_state_dict(tmp_path) == {"step": 1}
    write_state_dict({"step": 4}, tmp_path)
    assert read_state_dict(tmp_path) == {"step": 4}


def test_a_folder_of_checkpoints_is_no_fresh_start(tmp_path):
    for inner in (
        "step_3/random_states_0.pkl",
        "checkpoints/checkpoint_3/random_states_0.pkl",
        "checkpoint-3/trainer_state.json",
        "a/x_model_states.pt",
        "b/__0_0.distcp",
    ):
        (file := tmp_path / inner).parent.mkdir(parents=True)
        file.touch()
        refused(tmp_path, "folders of their own", Path(inner).parent)
        file.unlink()


def train_and_write(engine, folder):
    job = Job(make_accelerator(engine), dropout=0.0)
    for _ in range(2):
        job.train(1)
        state = job.accelerator.get_state_dict({**job.targets, "rng": None}, form="sharded")
        writing = write_state_dict(state, folder, blocking=False)
    writing.result()


def read_and_train(engine, folder):
    job = Job(make_accelerator(engine), seed=1, dropout=0.0)
    job.accelerator.load_from_state_dict(read_state_dict(folder), {**job.targets, "rng": None})
    assert this_job.has_progress
    return job.train(2)


def edit_and_load(folder):
    accelerator = make_accelerator("fsdp2")
    model = accelerator.prepare(torch.nn.Linear(5, 3))
    for name in ("a", "b"):
        write_state_dict(accelerator.get_state_dict({"old": model, "step": 3}, form="sharded"), folder / name)
    expected = accelerator.get_state_dict(model, all_processes=True)
    accelerator.wait_for_everyone()
    for parameter in model.parameters():
        parameter.data.zero_()
    state = read_state_dict(folder / "a")
    assert state.pop("step") == 3
    state["old"]["bias"] = state["old"]["bias"].full_tensor() + 1
    accelerator.load_from_state_dict({"new": state["old"]}, {"new": model})
    assert_same(accelerator.get_state_dict(model, all_processes=True), {**expected, "bias": expected["bias"] + 1})
    # One process may look at the tensors, which reads them.
    norm = torch.nn.LayerNorm(3)
    write_state_dict(accelerator.get_state_dict(norm, form="sharded"), folder / "whole")
    accelerator.wait_for_everyone()
    state = read_state_dict(folder / "whole")
    assert not accelerator.is_main_process or [tensor.sum() for tensor in state.values()] == [3, 0]
    assert not warnings_of(accelerator.load_from_state_dict, state, norm)[1]
    with pytest.raises(ValueError, match="different saves"):
        accelerator.load_from_state_dict(read_state_dict(folder / "ab"[accelerator.process_index]), {"old": model})


def load_pretrained(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    config = LlamaConfig(**sizes, tie_word_embeddings=True)
    torch.manual_seed(0)
    saved = LlamaForCausalLM(config)
    accelerator = make_accelerator("single")
    saved.save_pretrained(folder / "several", max_shard_size="5KB")
    saved.save_pretrained(folder / "one")
    accelerator.save_model(saved, folder / "pickles", max_shard_size="5KB", safe_serialization=False)
    for name in ("several", "one", "pickles"):
        model = LlamaForCausalLM(config)
        accelerator.load_from_state_dict(read_state_dict(folder / name), model)
        assert_same(model.state_dict(), saved.state_dict())


def load_large(engine, source, folder):
    accelerator = make_accelerator(engine)
    model = accelerator.prepare(torch.nn.Linear(8192, 8192, bias=False))
    form = "sharded" if source == "sharded" else "full"
    state = accelerator.get_state_dict(model, form=form)
    write_state_dict(state, folder)
    # This also reads in the code of a load, which would count as pages of files.
    accelerator.load_from_state_dict(state, model)
    del state
    weight = next(model.parameters()).data
    local = weight.to_local() if engine == "fsdp2" else weight
    expected = local[::64].clone()
    local.zero_()
    accelerator.wait_for_everyone()

    peak = HostPeak()
    state = read_state_dict(folder) if source != "main" or accelerator.is_main_process else None
    assert peak.rise() < 16 << 20
    peak = AnonymousPeak()
    accelerator.load_from_state_dict(state, model)
    assert peak.rise() < 80 << 20
    assert torch.equal(local[::64], expected)


def load_edited(folder):
    accelerator = make_accelerator("single")
    model = torch.nn.Linear(4096, 4096, bias=False)
    save_file({"weight": torch.ones(4096, 4096)}, folder / "model.safetensors")
    for state in (read_state_dict(folder), load_file(folder / "model.safetensors")):
        # Through NumPy, so that torch does not know of it.
        state["weight"].numpy()[::1000, 5] = 2
        expected = state["weight"].clone()
        for _ in range(2):
            accelerator.load_from_state_dict(state, model)
            assert torch.equal(model.weight, expected) and torch.equal(state["weight"], expected)


class LoadTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    @tiered(
        [("zero3", 2, "fsdp2", 3), ("fsdp2", 3, "zero2", 2), ("ddp", 2, "single", 1)], quick=[("zero3", 2, "fsdp2", 3)]
    )
    def test_resumes_on_another_setup(self, writer, writers, reader, readers):
        launch(train_and_write, writers, writer, self.folder)
        assert len(files_in(self.folder)) == writers
        oracle = PlainJob()
        oracle.train(2)
        assert_same(read_state_dict(self.folder, form="full")["model"], oracle.model_state(), **ROUNDING)
        assert_same(launch(read_and_train, readers, reader, self.folder)[0], oracle.train(2), **ROUNDING)

    def test_a_sharded_folder_can_be_edited(self):
        launch(edit_and_load, 2, self.folder)

    @require_transformers
    def test_save_pretrained_and_save_model(self):
        launch(load_pretrained, 1, self.folder)

    @tiered([("fsdp2", "sharded"), ("fsdp2", "full"), ("fsdp2", "main")], quick=[("fsdp2", "main")])
    @require_peak_memory
    def test_a_load_copies_no_whole_tensor(self, engine, source):
        launch(load_large, 2, engine, source, self.folder)

    @slow
    def test_edits_of_a_mapped_state_outlast_a_load(self):
        launch(load_edited, 1, self.folder)
