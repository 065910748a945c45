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
"""The pipeline of `Accelerator.load_from_state_dict`."""

from __future__ import annotations

from .base import BaseLoad
from .bound import BoundLoad
from .fetch import Fetching
from .optional_keys import OptionalKeysSource
from .pages import FilesLoad
from .placements import PlacementsLoad, PlacementsSource
from .pretrained import PretrainedLoad, PretrainedSource
from .reconcile import Reconciling
from .sharded import ShardedLoad, ShardedSource
from .source import BaseSource
from .stages import StagesLoad
from .subclasses import SubclassLoad, SubclassSource


class Source(
    SubclassSource,
    OptionalKeysSource,
    PretrainedSource,
    ShardedSource,
    PlacementsSource,
    BaseSource,
):
    """The last base reads the full form. Each of the others adds something that a state may have."""


class Load(
    BoundLoad,
    SubclassLoad,
    PretrainedLoad,
    FilesLoad,
    ShardedLoad,
    StagesLoad,
    PlacementsLoad,
    Reconciling,
    Fetching,
    BaseLoad,
):
    """The last base is the pipeline. Each of the others adds one feature, by extending some of its methods."""

    source_class = Source
