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

import json
import os
import pickle
import re
import shutil
import unittest
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from accelerate.test_utils.testing import slow
from accelerate.utils import flatten_state_dict, read_state_dict, write_state_dict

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
    assert_same(read_state_dict(tmp_path / "folder"), step.sharded[0] | step.sharded[1])
    torch.save(step.sharded, tmp_path / "list.pt")
    for name in ("folder", "list.pt"):
        state = read_state_dict(tmp_path / name, form="full")
        assert_same(state, step.full)
        assert state["model"]["head.weight"] is state["model"]["embed.weight"]
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in state["model"].values())
    with pytest.raises(ValueError, match="00000-of-00002.*lacks the dict of process 1"):
        read_state_dict(files_in(tmp_path / "folder")[0], form="full")
    with pytest.raises(ValueError, match="`form` must be"):
        read_state_dict(tmp_path / "folder", form="sharded")


def test_where_nothing_was_saved(tmp_path):
    (tmp_path / "notes.txt").touch()
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=re.escape(str(path))):
            read_state_dict(path)
    write_state_dict(steps()[0].sharded[0], tmp_path)
    with pytest.raises(FileNotFoundError, match=r"lacks state-\*-\w+-00001-of-00002.safetensors"):
        read_state_dict(tmp_path)


def test_a_lost_or_exchanged_file_of_ours(tmp_path):
    write_all(steps()[0], tmp_path / "a")
    write_all(steps()[1], tmp_path / "b")
    (kept, lost), (_, stranger) = files_in(tmp_path / "a"), files_in(tmp_path / "b")
    lost.unlink()
    refused(tmp_path / "a", "lacks", lost.name[14:])
    shutil.copy(stranger, tmp_path / "a")
    refused(tmp_path / "a", "lacks", lost.name[14:])
    for source in (stranger, kept):
        shutil.copy(source, lost)
        refused(tmp_path / "a", lost, "mixed from different saves")
    for file in files_in(tmp_path / "b"):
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


def test_a_newer_version_of_our_files(tmp_path):
    write_state_dict({"step": 1}, tmp_path)
    (file,) = files_in(tmp_path)
    file.write_bytes(file.read_bytes().replace(b'"accelerate_file":"1"', b'"accelerate_file":"2"'))
    refused(tmp_path, file, "format version 2")


def test_no_code_runs(tmp_path):
    torch.save(MakesAFolder(str(tmp_path / "made")), tmp_path / "file.pt")
    refused(tmp_path / "file.pt", "file.pt", "Weights only")
    assert not (tmp_path / "made").exists()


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


def test_damaged_hub_folders(tmp_path, hub):
    save_file(WEIGHTS, tmp_path / "outside.safetensors")
    for name in ("../outside.safetensors", str(tmp_path / "outside.safetensors")):
        write_index(hub, dict.fromkeys(WEIGHTS, name))
        refused(hub, INDEX, name, "outside its folder")
    os.mkfifo(hub / "pipe")
    for name in ("3.safetensors", "pipe", ""):
        write_index(hub, {"a": name})
        refused(hub, hub / name, "missing, or is not a file")
    for files in ({"a": "2.safetensors"}, {"a": "1.safetensors", "b": "2.safetensors"}):
        write_index(hub, files)
        refused(hub, "2.safetensors", "mixed from different saves")
    for text in ("", '{"weight_map": {"a": "1.saf', "[]", '{"weight_map": {}}', '{"weight_map": {"a": 1}}'):
        (hub / INDEX).write_text(text)
        refused(hub, INDEX, "damaged")
    (hub / INDEX).unlink()
    refused(hub, "1.safetensors", "no save, index")


def test_a_url_or_a_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    refused("s3://bucket/run", "is a URL")
    with pytest.raises(ValueError, match="is a URL"):
        write_state_dict({"step": 1}, "s3://bucket/run")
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
    return job.train(2)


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
