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
"""Lets a prepared dataloader resume in the middle of an epoch, with the batches of a run that never stopped.

A running iterator cannot be saved: it is made of Python generators and worker processes. But an epoch follows from the
state that it starts with, so it is enough to save that state and a count of batches. There are three steps.

1. Tracking happens in every program, since nobody knows yet whether it will save. When an epoch starts, the tracker
   records the random generators and the samplers' state, and then it counts the batches that the training loop gets.
   Accelerate's dataloaders read one batch ahead of the loop, so the generators are also recorded before each read.
   Worker processes send theirs along with each batch. Tracking draws no random number and changes no batch.

2. Capture turns these records into an `Entry`, one for each rank. Restoring checks that an entry fits the dataloader,
   adapts it to another batch size or number of ranks, and leaves it with the tracker. No data is read yet.

3. Replay happens in the next `for batch in dataloader`. It goes back to the state that the epoch started with, creates
   the iterator, and skips the batches that were done. It then reads the batch that the saved run had read ahead, with
   the same draws, and compares checksums. Last, it puts back the generators that the checkpoint was taken with.
   After a state from inside the loop on its last batch, that loop is empty, so the code after the loop runs once.

Each module imports only from those below it:

    checkpoint         `capture` and `plan_restore`, which `get_state_dict` and `load_from_state_dict` call
    resharding         adapts an entry to another batch size, or number of ranks or workers
    prefetch           the hooks for XLA's wrapper, whose thread runs ahead of the training loop
    sequence_parallel  DeepSpeed's adapter, which holds batches back from the training loop
    hooks              what `data_loader.py` calls: the wrapper around `__iter__`, and the public members
    skipping           makes `skip_first_batches` work together with a loaded position
    tracker            the records of a dataloader, and of each loop over it
    call_site          whether the script has left its `for` statement
    replay             brings a new iterator to a saved position
    workers            follows and restores the generators in worker processes
    snapshot           reads and sets the state of samplers and datasets
    entry              the stored form
    checksums          notices when a resumed epoch differs from the saved epoch
    generators         treats the random generators of torch, NumPy and Python alike
    structure          finds the samplers and datasets inside a dataloader
"""
