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
import json
import shutil

import torch
from fsspec.implementations.memory import MemoryFileSystem

from accelerate.utils import write_state_dict

from ..files.saves import files_in, flip
from ..harness import PlainJob
from .running import STORED, checkpoint


def test_targets_values_and_tensors(tmp_path):
    job = PlainJob()
    job.train(2)
    state = {
        "models": [job.model.state_dict()],
        "optimizers": [job.optimizer_state()],
        "step": 2,
        "best": float("inf"),
    }
    write_state_dict({**state, "schedulers": [job.scheduler.state_dict()]}, tmp_path)
    tensors = [*job.model.parameters(), *job.model.buffers()]
    size = sum(tensor.nbytes for tensor in tensors)

    report = json.loads(checkpoint("inspect", tmp_path, "--json", "--tensors").out)
    assert report["kind"] == "write_state_dict"
    assert [(target["key"], target["kind"]) for target in report["targets"]] == [
        ("models/0", "weights"),
        ("optimizers/0", "optimizer"),
        ("schedulers/0", "scheduler"),
    ]
    assert (report["targets"][0]["num_tensors"], report["targets"][0]["bytes"]) == (len(tensors), size)
    expected = {"step": 2, "best": "inf", "optimizers/0/param_groups/0/lr": 0.016, "schedulers/0/last_epoch": 2}
    assert report["values"].items() >= expected.items()

    rows = checkpoint("inspect", tmp_path, "--tensors").rows()
    elements = sum(tensor.numel() for tensor in tensors)
    assert f"models/0 weights {len(tensors)} {elements} {size / 1000:.3g} KB float32, int64" in rows
    assert {"step 2", "models/0/head.weight [11, 7] float32 tied to models/0/embed.weight"} <= set(rows)


def test_a_folder_of_steps_lists_its_saves_and_shows_the_newest(tmp_path):
    write_state_dict({"step": 5}, tmp_path / "step_5")
    shutil.copytree(STORED / "written_sharded", tmp_path / "step_20")
    shutil.copytree(
        STORED / "written_sharded", tmp_path / "step_100", ignore=shutil.ignore_patterns("*1-of*", "*saved")
    )
    result = checkpoint("inspect", tmp_path)
    rows = result.rows()
    assert rows[:3] == [f"Checkpoint: {tmp_path / 'step_20'}", "Kind: write_state_dict", "Processes: 2"]
    assert {"step_100 unfinished 0", "step_20 complete 2", "step_5 complete 1"} <= set(rows)
    assert result.err.startswith("warning: Passing over") and result.err.count("\n") == 1

    files_in(tmp_path / "step_20")[0].unlink()
    assert {"step_20 damaged 2", "step_5 complete 1"} <= set(checkpoint("inspect", tmp_path, status=1).rows())
    (tmp_path / "step_20" / "damaged.txt").touch()
    assert checkpoint("inspect", tmp_path).rows()[0] == f"Checkpoint: {tmp_path / 'step_5'}"


def test_no_tensor_data_is_read(url, monkeypatch):
    write_state_dict({"model": {f"{i}.weight": torch.zeros(1 << 20) for i in range(8)}, "step": 3}, url)
    fetched, cat_file = [], MemoryFileSystem.cat_file

    def counting(*args, **kwargs):
        data = cat_file(*args, **kwargs)
        fetched.append(len(data))
        return data

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counting)
    assert "model weights 8 8,388,608 33.6 MB float32" in checkpoint("inspect", url, "--tensors").rows()
    # The header and the plain values are in the first and the last block of the file.
    assert 0 < sum(fetched) < 1 << 20


def test_no_mapped_tensor_is_read(tmp_path):
    write_state_dict({"model": {"weight": torch.zeros(1 << 20)}}, tmp_path)
    flip(files_in(tmp_path)[0], 2 << 20)
    # Any use of the tensor's values would find the damage.
    checkpoint("inspect", tmp_path, "--tensors")
    checkpoint("verify", tmp_path, status=1)
