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
"""Whatever happens to the bytes of a save, a read gives an error or the state that was written."""

import copy
import io
import os
import random
import shutil

import pytest
import torch

from accelerate.state_dict.transport import deliver
from accelerate.test_utils.testing import slow
from accelerate.utils import DamagedCheckpointError, read_state_dict, write_state_dict

from ..harness import Job, assert_same, launch, make_accelerator
from .saves import files_in, flip, steps, write_all


def damage(folder, rng):
    path = rng.choice(files_in(folder))
    data = bytearray(path.read_bytes())
    # The header and the checksums are a small part of a file, so its ends are hit more often.
    at = rng.choice([rng.randrange(len(data)), rng.randrange(400), len(data) - rng.randint(1, 400)])
    match rng.choice(["bit", "bit", "bit", "fill", "move", "cut", "grow", "remove"]):
        case "bit":
            data[at] ^= 1 << rng.randrange(8)
        case "fill":
            data[at : at + 4096] = rng.choice([b"\0", b"\xff"]) * len(data[at : at + 4096])
        case "move":
            data[at:] = data[at + 64 :] + data[at : at + 64]
        case "cut":
            del data[at:]
        case "grow":
            data += bytes(rng.randint(1, 8))
        case "remove":
            return rng.choice(sorted(folder.iterdir())).unlink()
    path.write_bytes(data)


def damage_and_load(form, folder, count):
    job, rng = Job(make_accelerator("single")), random.Random(count)
    # Large enough for several blocks, of which opening the save reads only the first and the last.
    targets = {"model": job.model, "optimizer": job.optimizer, "large": torch.nn.Linear(600, 600)}
    job.train(1)
    expected = job.accelerator.get_state_dict(targets)
    write_state_dict(job.accelerator.get_state_dict(targets, form=form), folder / "intact")
    job.train(1)
    targets["large"].weight.data += 1
    before = job.accelerator.get_state_dict(targets)
    errors = 0
    for i in range(count):
        damaged = shutil.copytree(folder / "intact", folder / str(i))
        damage(damaged, rng)
        try:
            job.accelerator.load_from_state_dict(read_state_dict(damaged), targets)
        except DamagedCheckpointError as error:
            assert str(damaged) in str(error)
            assert_same(job.accelerator.get_state_dict(targets), before)
            with pytest.raises(DamagedCheckpointError):
                read_state_dict(damaged, form="full")
            errors += 1
        else:
            assert_same(job.accelerator.get_state_dict(targets), expected)
            job.accelerator.load_from_state_dict(before, targets)
        shutil.rmtree(damaged)
    print(f"{errors} of {count} were errors.")
    assert errors > count * 0.7


def test_a_damaged_save_gives_an_error_or_the_right_state(tmp_path):
    launch(damage_and_load, 1, "sharded", tmp_path, 40)


@slow
@pytest.mark.parametrize("form", ["full", "sharded"])
def test_much_more_damage(tmp_path, form):
    launch(damage_and_load, 1, form, tmp_path, 300)


def test_damage_to_the_save_of_several_processes(tmp_path):
    write_all(steps()[0], tmp_path / "intact")
    rng = random.Random(0)
    for i in range(60):
        damage(folder := shutil.copytree(tmp_path / "intact", tmp_path / str(i)), rng)
        try:
            assert_same(read_state_dict(folder, form="full"), steps()[0].full)
        except DamagedCheckpointError as error:
            assert str(folder) in str(error)


@pytest.mark.parametrize(
    "use",
    [
        lambda tensor: tensor[0] + 1,
        lambda tensor: torch.cat([torch.ones(1), tensor]),
        lambda tensor: torch.ones(1 << 20).copy_(tensor),
        lambda tensor: tensor.numpy(),
        lambda tensor: torch.save(tensor, io.BytesIO()),
        copy.deepcopy,
    ],
)
def test_any_use_of_a_tensor_checks_it(tmp_path, use):
    state = {"hit": torch.rand(1 << 20), "spared": torch.rand(1 << 20)}
    write_state_dict(state, tmp_path)
    flip(file := files_in(tmp_path)[0], 1 << 21)
    for path in (tmp_path, file):
        read = read_state_dict(path)
        assert read["hit"].shape == (1 << 20,)
        with pytest.raises(DamagedCheckpointError, match=file.name):
            use(read["hit"])
        use(read["spared"])
        assert type(read["spared"]) is torch.Tensor and torch.equal(read["spared"], state["spared"])


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "use",
    [
        torch.tensor,
        torch.Tensor,
        torch.nn.Parameter,
        lambda tensor: torch.as_tensor(tensor, dtype=torch.float64).float(),
        lambda tensor: torch.asarray(tensor, copy=True),
        lambda tensor: torch.empty(0).set_(tensor),
    ],
)
def test_constructors_check_a_tensor_too(tmp_path, use):
    state = {"hit": torch.rand(1 << 20), "spared": torch.rand(1 << 20)}
    write_state_dict(state, tmp_path)
    flip(files_in(tmp_path)[0], 1 << 21)
    read = read_state_dict(tmp_path)
    with pytest.raises(DamagedCheckpointError):
        use(read["hit"])
    assert torch.equal(use(read["spared"]), state["spared"])


def load_with_one_damaged_share(folder):
    accelerator = make_accelerator("fsdp2")
    # The check then takes a round for each run of blocks, and the processes have different numbers of those.
    deliver._ROUND_SECONDS = 0
    targets = {name: accelerator.prepare(torch.nn.Linear(1024, 1024, bias=False)) for name in ("a", "b")}
    for form in ("full", "sharded"):
        write_state_dict(accelerator.get_state_dict(targets, form=form), folder / form)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            # Only the last process needs this part of the last target.
            file = files_in(folder / form)[-1]
            flip(file, os.path.getsize(file) - 600_000)
        for model in targets.values():
            model.weight.data += 1
        before = accelerator.get_state_dict(targets, all_processes=True)
        for reads in (True, accelerator.is_main_process):
            state = read_state_dict(folder / form) if reads else None
            with pytest.raises(DamagedCheckpointError, match=files_in(folder / form)[-1].name):
                accelerator.load_from_state_dict(state, targets)
            assert_same(accelerator.get_state_dict(targets, all_processes=True), before)
        # Damage to what a load does not read does not stop it.
        accelerator.load_from_state_dict(read_state_dict(folder / form), {"a": targets["a"]})


def test_damage_that_one_process_finds_stops_all_before_they_write(tmp_path):
    launch(load_with_one_damaged_share, 2, tmp_path)
