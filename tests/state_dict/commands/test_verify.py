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
import os
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from accelerate.utils import write_state_dict

from ..files.saves import files_in, flip
from .running import STORED, checkpoint


def weights():
    return {"a": torch.arange(100_000.0), "b": torch.ones(3, dtype=torch.bfloat16)}


def test_every_part_of_every_file_counts(tmp_path):
    folder = shutil.copytree(STORED / "written_sharded", tmp_path / "sharded")
    write_state_dict(weights(), tmp_path / "full")
    assert "OK. Every checksum matches (2 files" in checkpoint("verify", folder).out
    for file in [*files_in(folder), *files_in(tmp_path / "full")]:
        size = file.stat().st_size
        for position in (0, 20, size // 2, size * 3 // 4, size - 1):
            flip(file, position)
            assert file.name in checkpoint("verify", file.parent, status=1).out
            flip(file, position)
    assert "OK" in checkpoint("verify", file).out
    flip(file, size // 2)
    checkpoint("verify", file, status=1)


def test_each_step_is_checked(tmp_path):
    for step in (1, 2, 3):
        write_state_dict(weights(), tmp_path / f"step_{step}")
    shutil.copytree(STORED / "written_sharded", tmp_path / "step_4", ignore=shutil.ignore_patterns("*1-of*", "*saved"))
    checkpoint("verify", tmp_path)
    flip(files_in(tmp_path / "step_1")[0], 300_000)
    files_in(tmp_path / "step_3")[0].unlink()
    lines = checkpoint("verify", tmp_path, status=1).out.replace(f"{tmp_path}{os.sep}", "").splitlines()
    starts = ["step_4: not checked", "step_3: DAMAGED", "step_2: OK", "step_1: DAMAGED"]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_steps_that_a_resume_cannot_use(tmp_path):
    write_state_dict(weights(), tmp_path / "step_1")
    (tmp_path / "step_2").mkdir()
    save_safetensors(weights(), tmp_path / "step_2")
    assert f"{tmp_path}: not checked. Cannot read" in checkpoint("verify", tmp_path, status=2).out
    os.truncate(tmp_path / "step_2" / "model.safetensors", 1000)
    assert "step_2: DAMAGED" in checkpoint("verify", tmp_path, status=1).out
    shutil.rmtree(tmp_path / "step_2")
    (tmp_path / "step_1" / "damaged.txt").touch()
    assert "marked as damaged" in checkpoint("verify", tmp_path, status=1).out


def test_a_url(url):
    write_state_dict(weights(), f"{url}/step_1")
    assert "step_1: OK" in checkpoint("verify", url).out


def test_the_checksums_of_torch_save_are_compared(tmp_path):
    torch.save(weights(), file := tmp_path / "pytorch_model.bin")
    assert "OK" in checkpoint("verify", tmp_path).out
    (tmp_path / "empty.log").touch()
    (tmp_path / "config.json").write_text('{"size": 1')
    assert "config.json" in checkpoint("verify", tmp_path, status=1).out
    (tmp_path / "config.json").write_text('{"size": 1}')
    assert "to compare (config.json, empty.log)" in checkpoint("verify", tmp_path).out
    flip(file, file.stat().st_size // 2)
    assert file.name in checkpoint("verify", tmp_path, status=1).out
    assert file.name in checkpoint("export", tmp_path, tmp_path / "out", status=1).err


def save_without_crc(state, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path / "pytorch_model.bin")
    finally:
        torch.serialization.set_crc32_options(True)


def save_safetensors(state, path):
    save_file(state, path / "model.safetensors")


def save_distributed(state, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=path, no_dist=True)


@pytest.mark.parametrize("save", [save_safetensors, save_without_crc, save_distributed])
def test_it_says_what_it_could_not_check(save, tmp_path):
    save(weights(), tmp_path)
    file = max(tmp_path.iterdir(), key=os.path.getsize)
    out = checkpoint("verify", tmp_path).out
    assert "OK" not in out and "Not checked" in out and f"with no checksums to compare ({file.name}" in out
    os.truncate(file, 1000)
    checkpoint("verify", tmp_path, status=1)
