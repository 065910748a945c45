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
"""
Keeps a second, generating model in step with the trained one, as reinforcement learning does. The same loop serves DDP,
FSDP and DeepSpeed. For an inference engine such as vLLM, call its `load_weights` in place of `copy_`.

    accelerate launch --use_fsdp examples/state_dict/sync_generator.py
"""

import argparse
from itertools import islice

import torch
from language_model import ByteModel, get_dataloader, get_loss

from accelerate import Accelerator


def generate(model: ByteModel, prompt: str, device: torch.device) -> str:
    tokens = torch.tensor([list(prompt.encode())], device=device)
    for _ in range(16):
        tokens = torch.cat([tokens, model(tokens)["logits"][:, -1:].argmax(-1)], dim=1)
    return bytes(tokens[0].tolist()).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    accelerator = Accelerator()
    torch.manual_seed(0)
    model = ByteModel(dropout=0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    model, optimizer, dataloader = accelerator.prepare(model, optimizer, get_dataloader())
    # Each process has a whole one, which is never prepared.
    generator = ByteModel().to(accelerator.device).eval().requires_grad_(False)

    for step, batch in enumerate(islice(dataloader, args.steps), 1):
        with accelerator.iter_state_dict(model, all_processes=True, map_location="on_device") as weights:
            for name, tensor in weights:
                generator.get_parameter(name).copy_(tensor)
        text = generate(generator, "The ", accelerator.device)

        loss = get_loss(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(
            f"step {step}/{args.steps} loss {loss:.4f} generator {get_loss(generator, batch):.4f} {text!r}"
        )
    accelerator.end_training()


if __name__ == "__main__":
    main()
