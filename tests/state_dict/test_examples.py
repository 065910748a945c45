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
"""Runs each script in `examples/state_dict`, stops it, and checks that it goes on as if it had not stopped."""

import contextlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import unittest

import psutil
import pytest
from parameterized import parameterized

from accelerate.test_utils.testing import slow
from accelerate.utils import read_state_dict

from .harness import (
    ROUNDING,
    assert_same,
    launch,
    launcher_environment,
    require_peft,
    require_transformers,
    reserved_port,
    tiered,
)
from .harness.processes import TIMEOUT
from .scripts import EXAMPLES, run_script


ON_CPU = {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "USE_TORCH_XLA": "0", "OMP_NUM_THREADS": "1"}


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+)/\d+ loss (\S+)", output, re.MULTILINE)}


def run_commands(*commands):
    """Runs `(arguments for Python, folder)` pairs side by side on the CPU, and returns the output of each."""
    processes = []
    try:
        for args, folder in commands:
            with (folder / "output.txt").open("w") as log:
                process = psutil.Popen(
                    [sys.executable, *args], cwd=folder, env=os.environ | ON_CPU, stdout=log, stderr=subprocess.STDOUT
                )
            processes.append(process)
        codes = [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:
            # Launchers put their workers in sessions of their own, out of reach of a process group's signal.
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
        outputs = [(folder / "output.txt").read_text() for _, folder in commands]
        print(*outputs, sep="\n")
    assert codes == [0] * len(commands)
    return outputs


class ExampleTest(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def use_tmp_path(self, tmp_path):
        self.folder = tmp_path
        self.checkpoint = tmp_path / "checkpoint"

    def run_example(self, script, engine, *args, num_processes=2, checkpoint=None, timeout=TIMEOUT, **environment):
        """Returns the loss that the script printed for each step."""
        args = [*args, f"--checkpoint={checkpoint or self.checkpoint}"]
        environment |= launcher_environment(engine, self.folder)
        num_processes = 1 if engine == "single" else num_processes
        return losses_in(launch(run_script, num_processes, script, engine, environment, args, timeout=timeout)[0])

    def check_resumes(self, script, engine, *args, stop, resume=(), **options):
        whole = self.run_example(script, engine, *args, checkpoint=self.folder / "other", **options)
        shutil.rmtree(self.folder / "other")
        before = self.run_example(script, engine, *args, *stop, **options)
        after = self.run_example(script, engine, *args, *resume, **options)
        assert before and after
        assert [*before.items(), *after.items()] == list(whole.items())
        return whole

    @tiered(["single", "ddp", "fsdp1_flat", "fsdp2", "zero3"], quick=["ddp"])
    def test_train(self, engine):
        losses = self.check_resumes("train.py", engine, "--steps=8", stop=["--stop-at=3"], resume=["--seed=1"])
        assert losses[8] < losses[1] - 1

    @slow
    def test_train_with_gradient_accumulation(self):
        self.check_resumes(
            "train.py", "ddp", "--steps=4", stop=["--stop-at=2"], ACCELERATE_GRADIENT_ACCUMULATION_STEPS="3"
        )

    @require_transformers
    @pytest.mark.time_limit(900)
    @slow
    def test_train_distilgpt2_under_fsdp2(self):
        # The second loss after the stop is the first that depends on the optimizer's state.
        args = ["--model=distilbert/distilgpt2", "--steps=3"]
        losses = self.check_resumes("train.py", "fsdp2", *args, stop=["--stop-at=1"], resume=["--seed=1"], timeout=400)
        # Untrained weights would give log(50257), which is 10.8.
        assert max(losses.values()) < 7
        shutil.rmtree(self.checkpoint)

    @slow
    def test_train_on_two_nodes_with_the_checkpoint_on_the_first(self):
        nodes = [self.folder / "first", self.folder / "second"]
        for node in nodes:
            node.mkdir()

        def run_on_nodes(*args):
            # `--multi_gpu` selects the launcher that spans machines, and `ON_CPU` keeps its processes off the GPUs.
            launcher = "-m accelerate.commands.launch --multi_gpu --num_machines=2 --num_processes=2 --same_network"
            script = [str(EXAMPLES / "train.py"), "--steps=6", *args]
            with reserved_port() as port:
                launcher = [*launcher.split(), "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
                commands = [([*launcher, f"--machine_rank={rank}", *script], node) for rank, node in enumerate(nodes)]
                return losses_in(run_commands(*commands)[0])

        whole = run_on_nodes("--checkpoint=other")
        run_on_nodes("--stop-at=3")
        assert [(node / "checkpoint").exists() for node in nodes] == [True, False]
        assert run_on_nodes("--seed=1") == {step: whole[step] for step in (4, 5, 6)}

    @slow
    def test_stop_and_resume(self):
        (output,) = run_commands(([str(EXAMPLES / "stop_and_resume.py"), "--steps=4", "--save-every=1"], self.folder))
        assert "All 4 losses are identical." in output
        assert output.count("Saved ") == 8

    @parameterized.expand([("other_loss", {2: "0.6"}), ("started_again", {1: "0.9", 2: "0.5"}), ("no_steps", {})])
    def test_stop_and_resume_fails_on_a_difference(self, _, resumed):
        compare = runpy.run_path(str(EXAMPLES / "stop_and_resume.py"))["compare"]
        with pytest.raises(SystemExit, match="does not match"):
            compare({1: "0.9", 2: "0.5"}, {1: "0.9"}, resumed)

    @slow
    def test_preemptible(self):
        self.check_resumes("preemptible.py", "fsdp2", "--steps=6", "--save-every=2", stop=["--steps=3"])
        assert list(self.folder.iterdir()) == [self.checkpoint]
        assert read_state_dict(self.checkpoint, form="full")["models"][0]["head.weight"].shape == (256, 64)

    @slow
    @require_peft
    def test_lora_only(self):
        self.check_resumes("lora_only.py", "fsdp2", "--steps=6", stop=["--steps=3"])
        names = read_state_dict(self.checkpoint)["model"]
        # Two matrices for each of two layers in three blocks.
        assert len(names) == 12 and all(".lora_" in name for name in names)

    @slow
    def test_sharded_save_resumes_on_another_process_count(self):
        whole = self.run_example("sharded_save.py", "single", "--steps=6", checkpoint=self.folder / "other")
        before = self.run_example("sharded_save.py", "fsdp2", "--steps=3", num_processes=3)
        after = self.run_example("sharded_save.py", "fsdp2", "--steps=6", num_processes=2)
        assert list(after) == [4, 5, 6]
        assert_same(before | after, whole, **ROUNDING)
        assert len(list(self.checkpoint.glob("*.safetensors"))) == 2
