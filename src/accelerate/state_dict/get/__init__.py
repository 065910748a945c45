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
"""The pipeline of `Accelerator.get_state_dict`."""

from __future__ import annotations

from .base import BaseGet
from .floor import Floor
from .placements import PlacementsGet
from .sharded import ShardedGet
from .stages import StagesGet
from .subclasses import SubclassGet
from .training import TrainingGet


class Get(
    Floor,
    ShardedGet,
    SubclassGet,
    StagesGet,
    PlacementsGet,
    TrainingGet,
    BaseGet,
):
    """The last base is the pipeline. Each of the others adds one feature, by extending some of its methods."""
