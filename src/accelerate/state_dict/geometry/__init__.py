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
Which part of a tensor is where. Nothing here communicates, or depends on an engine's library.

Every way of sharding comes down to one description. A box is a block of a tensor, and a `Shard` is the boxes that one
process holds, with views of their memory. The code that moves or stores data knows only shards.

    boxes.py, shard.py   boxes and shards
    composite.py         a tensor subclass, with a shard for each tensor inside it
    mesh.py              the boxes of a DTensor
    ranges.py, zero.py   the boxes of a parameter in a flat partition, as FSDP1 and ZeRO have
    slices.py            the boxes of a tensor-parallel slice that is a plain tensor
"""
