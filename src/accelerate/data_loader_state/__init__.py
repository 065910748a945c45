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
"""Tracks a prepared dataloader's position, and brings it back to a saved one.

An epoch follows from the state that it starts with. So each pass over a dataloader notes that state and counts its
batches (`tracker`), and a resume starts the epoch again from the note and skips that many (`replay`). A prepared
dataloader reads one batch ahead, so the generators are also noted before that read, which a resume has to repeat.

`structure` finds the samplers and datasets, `snapshot` reads their state, and `entry` is the stored form. `checkpoint`
takes an entry and checks that a saved one fits. `prefetch` follows XLA's wrapper.
"""
