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
"""The models that are measured."""

import torch
from torch import nn


# Blocks, linear layers in each, and their width. A tenth has fewer tensors or narrower ones.
SHAPES = {
    "large": (25, 6, 448),
    "many": (50, 20, 48),
    "few": (4, 2, 2048),
    "many / 10": (5, 20, 48),
    "few / 10": (4, 2, 648),
    "one": (1, 1, 6144),
    "tiny": (10, 1, 8),
    "tiny / 10": (1, 1, 8),
}


class Block(nn.Sequential):
    pass


class Stack(nn.Module):
    _no_split_modules = ["Block"]

    def __init__(self, blocks: int, layers: int, width: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(*(nn.Linear(width, width) for _ in range(layers))) for _ in range(blocks)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The residual keeps the gradients of a deep stack from vanishing, which would leave only zeros to compare.
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


def build(shape: str) -> nn.Module:
    torch.manual_seed(0)
    return Stack(*SHAPES[shape])


def loss(shape: str, model: nn.Module, device: torch.device) -> torch.Tensor:
    return model(torch.randn(2, SHAPES[shape][2], device=device))
