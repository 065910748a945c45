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
"""What all four commands share: errors, exit statuses, and text that is safe for a terminal."""

import argparse
import json
import os
import subprocess
import sys

import pytest
import torch

from accelerate.test_utils.testing import slow
from accelerate.utils import write_state_dict

from ..files.saves import MakesAFolder, files_in
from .running import checkpoint, error_of


ODD = "a\x1b[2J\r\n\u202e/../../b"


def arguments(command, path):
    return {"diff": [command, path, path], "export": [command, path, path.parent / "out"]}.get(
        command, [command, path]
    )


@pytest.mark.parametrize("command", ["inspect", "verify", "diff", "export"])
def test_an_error_is_one_line_and_its_status_tells_damage(command, tmp_path):
    path = tmp_path / "save"
    assert error_of(*arguments(command, path)) == f"error: {path} does not exist."
    path.mkdir()
    assert "Nothing has been saved" in error_of(*arguments(command, path))
    write_state_dict({"w": torch.ones(3)}, path)
    (file,) = files_in(path)
    os.truncate(file, 100)
    result = checkpoint(*arguments(command, path), status=1)
    assert file.name in result.out + result.err and (result.out + result.err).count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_bad_arguments_are_not_a_finding():
    for args in ([], ["diff", "a"], ["export", "a", "b", "--dtype", "int8"]):
        assert "usage: accelerate checkpoint" in checkpoint(*args, status=2).err
    assert "lots" in error_of("export", "a", "b", "--max-shard-size", "lots")
    assert "nonesuch" in error_of("inspect", "nonesuch://bucket/run")


def test_names_stay_text(tmp_path):
    weight = torch.ones(2)
    a, b, out = tmp_path / "a\x1b[31m", tmp_path / "b", tmp_path / "deep" / "er" / "out"
    write_state_dict({ODD: {ODD: weight, f"{ODD}2": weight}, f"note{ODD}": ODD}, a)
    write_state_dict({ODD: {ODD: weight + 1}, "other": {"w": weight}}, b)
    results = [
        checkpoint("inspect", a, "--tensors"),
        checkpoint("inspect", a, "--tensors", "--json"),
        checkpoint("verify", a),
        checkpoint("diff", a, b, status=1),
        checkpoint("export", a, out),
        checkpoint("export", b, out, status=2),
    ]
    for result in results:
        assert all(line.isprintable() for line in (result.out + result.err).split("\n")), result
    assert r"a\x1b[2J\r\n\u202e/../../b" in results[0].out
    assert json.loads(results[1].out)["values"] == {f"note{ODD}": ODD}
    assert [path for path in (tmp_path / "deep").rglob("*") if path.is_file()] == [out / "model.safetensors"]


def test_a_pickle_runs_only_if_it_is_trusted(tmp_path):
    file, made = tmp_path / "old.pt", tmp_path / "made"
    torch.save({"args": argparse.Namespace(lr=0.1), "code": MakesAFolder(str(made))}, file)
    assert "pass `--trust-pickles`." in error_of("inspect", file) and not made.exists()
    assert "args Namespace(lr=0.1)" in checkpoint("inspect", file, "--trust-pickles").rows()
    assert made.exists()


def test_an_entry_that_cannot_be_read_is_named_and_blocks_no_other(tmp_path):
    torch.save({"args": argparse.Namespace(lr=0.1), "model": {"w": torch.ones(1)}}, file := tmp_path / "old.pt")
    result = checkpoint("inspect", file)
    assert "args unreadable 0 0 0 B" in result.rows() and "--trust-pickles" in result.err
    assert "Not checked: whether 'args' loads" in checkpoint("verify", file).out
    assert "not all could be compared" in error_of("diff", file, file)
    checkpoint("diff", file, file, "--trust-pickles")
    assert "--trust-pickles" in error_of("export", file, tmp_path / "out", "--key=args")
    checkpoint("export", file, tmp_path / "out")


@slow
def test_the_real_command_ends_quietly_when_its_reader_leaves(tmp_path):
    write_state_dict({f"weight{i}": torch.ones(1) for i in range(5000)}, tmp_path)
    command = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "checkpoint", "inspect", "--tensors"]
    with subprocess.Popen([*command, tmp_path], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == f"Checkpoint: {tmp_path}\n"
        process.stdout.close()
        assert "Error" not in process.stderr.read()
        assert process.wait(60) == 141
