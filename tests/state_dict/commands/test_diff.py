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
import torch
from safetensors.torch import save_file

from accelerate.utils import read_state_dict, write_state_dict

from ..harness import PlainJob
from .running import STORED, checkpoint, error_of


NAN, INF = float("nan"), float("inf")


def diff(folder, a, b, *options, status=1):
    write_state_dict(a, folder / "a")
    torch.save(b, folder / "b.pt")
    return checkpoint("diff", folder / "a", folder / "b.pt", *options, status=status).rows()


def test_the_form_and_the_place_of_a_save_do_not_matter(url):
    write_state_dict(read_state_dict(STORED / "written_sharded", form="full"), url)
    assert "They are the same" in checkpoint("diff", STORED / "written_sharded", url).out


def test_keys_shapes_and_values(tmp_path):
    large = torch.zeros(3, 1 << 19)
    changed = large.clone()
    changed[0, 0], changed[2, -1] = 0.25, -0.5
    a = {"small": torch.zeros(2), "large": large, "shape": torch.ones(2), "dtype": torch.ones(2), "old": torch.ones(1)}
    b = {"small": torch.ones(2) / 8, "large": changed, "shape": torch.ones(3), "dtype": torch.ones(2).bfloat16()}
    a, b = {"model": a, "step": 1, "seen": [1, 2]}, {"model": b, "step": 2, "seen": [1, 2], "new": {"x": 1, "y": 2}}
    rows = [row for row in diff(tmp_path, a, b)[2:] if row and not row.startswith(("-", "Key", "Tensor"))]
    assert rows == [
        "model/old A",
        "new B",
        "model/shape float32 [2] float32 [3]",
        "model/dtype float32 [2] bfloat16 [2]",
        "step 1 2",
        "model/large 0.5 2 of 1,572,864 0",
        "model/small 0.125 2 of 2 0",
        "They differ in 5 keys, and in the values of 2 of 3 tensors.",
    ]
    diff(tmp_path, a, b, "--key", "seen", status=0)
    assert "It has 'model', 'step', 'seen'" in error_of("diff", tmp_path / "a", tmp_path / "b.pt", "--key=other")


def test_nans_infinities_and_large_integers(tmp_path):
    def state(values, count):
        odd = {"empty": torch.ones(0, 2), "flag": torch.tensor(True), "complex": torch.tensor([1j])}
        return {"x": torch.tensor(values), "count": torch.tensor(count), "loss": NAN, "losses": [NAN], "odd": odd}

    a = state([NAN, INF, 0.0, 1.0], 1 << 60)
    diff(tmp_path, a, state([-NAN, INF, -0.0, 1.0], 1 << 60), status=0)
    rows = diff(tmp_path, a, state([NAN, INF, NAN, 1.5], (1 << 60) + 1))
    assert rows[-4:-2] == ["x 0.5 2 of 4 1", "count 1 1 of 1 0"]
    assert "x inf 1 of 4 0" in diff(tmp_path, a, state([NAN, -INF, 0.0, 1.0], 1 << 60))


def test_weights_are_compared_with_the_model_of_a_training_state(tmp_path):
    embed, run, file = torch.rand(3, 2), tmp_path / "run", tmp_path / "model.safetensors"
    write_state_dict({"models": [{"module.embed": embed, "module.head": embed}], "step": 3}, run)
    save_file({"embed": embed}, file)
    assert "Only 'models/0' of A is compared" in checkpoint("diff", run, file).out
    save_file({"embed": embed, "head": embed + 1}, file := tmp_path / "untied.safetensors")
    assert "head 1 6 of 6 0" in checkpoint("diff", file, run, status=1).rows()


def test_an_optimizer_by_number_against_one_by_name(tmp_path):
    job = PlainJob()
    job.train(1)
    named = {"model": job.model_state(), "optimizer": job.optimizer_state()}
    numbered = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
    diff(tmp_path, {**named, "_accelerate": {"version": 1}}, numbered, status=0)
    job.optimizer.state[job.model.head.bias]["exp_avg"][0] += 0.5
    assert "optimizer/state/head.bias/exp_avg 0.5 1 of 11 0" in diff(tmp_path, named, numbered)


def test_adapters_that_are_scaled_differently(tmp_path):
    for alpha in ("8", "64"):
        (tmp_path / alpha).mkdir()
        save_file({"base_model.model.q.lora_A.weight": torch.ones(1)}, tmp_path / alpha / "adapter_model.safetensors")
        (tmp_path / alpha / "adapter_config.json").write_text(f'{{"lora_alpha": {alpha}}}')
    assert "adapter_config/lora_alpha 8 64" in checkpoint("diff", tmp_path / "8", tmp_path / "64", status=1).rows()
