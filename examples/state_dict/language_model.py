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
"""The model, the text and the loss that the examples share. Nothing here is about checkpoints."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


# The language reference behind Python's `help()`: real English that needs no download.
TEXT = "\n".join(topics.values())
SEQUENCE_LENGTH = 32


class Block(nn.Module):
    """Mixes each position with the one before it."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(2 * width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        current = self.norm(x)
        previous = nn.functional.pad(current[:, :-1], (0, 0, 1, 0))
        return x + self.dropout(self.down(self.up(torch.cat([current, previous], dim=-1)).relu()))


class ByteModel(nn.Module):
    """Predicts the next byte."""

    # The units for FSDP's transformer-based wrapping.
    _no_split_modules = ["Block"]

    def __init__(self, width: int = 64, dropout: float = 0.1) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(3)))
        self.head = nn.Linear(width, 256)

    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.head(self.blocks(self.embed(input_ids)))}


def get_model(name: str | None = None) -> nn.Module:
    """The causal language model `name` from the Hugging Face Hub or a folder, or else the built-in one."""
    if name is None:
        return ByteModel()
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, use_cache=False).train()


def get_dataloader(name: str | None = None, batch_size: int = 4) -> DataLoader:
    """Shuffled pieces of the text, in the tokens of the model `name`."""
    if name is None:
        tokens = list(TEXT.encode())
    else:
        from transformers import AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(name)(TEXT, verbose=False)["input_ids"]
    pieces = torch.tensor(tokens).unfold(0, SEQUENCE_LENGTH + 1, SEQUENCE_LENGTH)
    return DataLoader(TensorDataset(pieces[:, :-1], pieces[:, 1:]), batch_size=batch_size, shuffle=True)


def get_loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs)["logits"].flatten(0, 1).float(), labels.flatten())
