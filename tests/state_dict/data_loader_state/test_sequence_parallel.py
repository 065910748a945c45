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
"""The dataloader of DeepSpeed's sequence parallelism resumes at any micro-batch."""

import unittest

import torch
from torch.utils.data import DataLoader, Dataset

from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig, RNGState, set_seed

from ..checks import warnings_of
from ..harness import launch, make_accelerator, require_deepspeed, require_transformers
from .dataloader_cases import no_warnings


class Sequences(Dataset):
    """The first token is the sample's number, and the others are drawn."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        tokens = torch.cat([torch.tensor([index]), torch.randint(32, (7,))])
        return {"input_ids": tokens, "labels": tokens, "position_ids": torch.arange(8)}


def run(accelerator, dataloader):
    """For each micro-batch what the step sees, and the state after it."""
    steps, states = [], []
    for epoch in range(dataloader.iteration, 2):
        for batch in dataloader:
            last = accelerator.gradient_state.end_of_dataloader
            steps.append((epoch, dataloader.batches_yielded, last, batch["input_ids"].tolist(), torch.rand(()).item()))
            states.append(accelerator.get_state_dict({"data": dataloader, "rng": RNGState()}, all_processes=True))
    return steps, states


def resume_at_every_micro_batch():
    from transformers import LlamaConfig, LlamaForCausalLM

    handler = DeepSpeedSequenceParallelConfig(sp_seq_length=8, sp_attn_implementation="sdpa")
    config = ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)
    accelerator = make_accelerator("zero1", parallelism_config=config)
    set_seed(0, device_specific=True)
    sizes = dict(vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(**sizes))
    optimizer = torch.optim.AdamW(model.parameters())
    model, _, dataloader = accelerator.prepare(model, optimizer, DataLoader(Sequences(), shuffle=True))
    with no_warnings():
        expected, states = run(accelerator, dataloader)
        assert [step[:2] for step in expected] == [(epoch, done + 1) for epoch in range(2) for done in range(6)]
        for done, state in enumerate(states[:7], 1):
            # This is how the Trainer gets its dataloader. Each is new, as in a job that has been restarted.
            prepared = accelerator.prepare_data_loader(DataLoader(Sequences(), shuffle=True))
            dataloader = accelerator.deepspeed_ulysses_dl_adapter(prepared, model)
            # The state of everything has the dataloader inside the adapter.
            accelerator.load_from_state_dict(state, {"data": prepared if done % 2 else dataloader, "rng": RNGState()})
            assert (dataloader.iteration, dataloader.batches_yielded) == expected[done - 1][:2]
            assert run(accelerator, dataloader)[0] == expected[done:], done

    alone = accelerator.prepare_data_loader(DataLoader(Sequences(), shuffle=True))
    _, warned = warnings_of(accelerator.load_from_state_dict, states[2]["data"], alone)
    assert "had 1 batch(es) of its last step still to train on" in warned


@require_deepspeed
@require_transformers
class SequenceParallelTest(unittest.TestCase):
    def test_it_resumes_at_every_micro_batch(self):
        launch(resume_at_every_micro_batch, 2)
