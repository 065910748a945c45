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
Resumes the `Trainer` of transformers on another engine or number of processes than the one that saved.

`Trainer` loads a checkpoint with the code of the running engine, which knows only that engine's files. Here the same
folder goes through `read_state_dict` and `load_from_state_dict` instead.

    adapter.py    the private methods of `Trainer` that are replaced
    load.py       what they do: load the weights, the optimizer and the generators
    groups.py     fits the saved parameter groups to this engine's
    position.py   makes sure that `Trainer` finds its place in the data, with the help of `arguments.py`

`import accelerate` imports this module, so the rest, and transformers, is imported when the mixin gets a subclass.
"""

from __future__ import annotations

from typing import Any


class TrainerResumeMixin:
    """
    Lets the `Trainer` of transformers, or a subclass such as TRL's `SFTTrainer`, resume from a checkpoint that any engine
    has written on any number of processes. The trainer still saves its own folders, and restores its own counters and
    place in the data. State that a subclass loads in its overrides of `Trainer`'s methods is loaded as before.

    The global batch size must be that of the saved run. If it is not, or if the checkpoint cannot continue that run for
    another reason, `train` raises a `ValueError` on every process.

    Attributes:
        resume_weights_only (`bool`, defaults to `True`):
            The `weights_only` of [`~utils.read_state_dict`]. Set it to `False` only for checkpoints that you trust.

    Example:

    ```python
    >>> from accelerate.utils import TrainerResumeMixin
    >>> from transformers import Trainer

    >>> class MyTrainer(TrainerResumeMixin, Trainer):
    ...     pass

    >>> MyTrainer(model, arguments, train_dataset=dataset).train(resume_from_checkpoint="out/checkpoint-500")
    ```
    """

    resume_weights_only: bool = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        from .adapter import replace_loads

        super().__init_subclass__(**kwargs)
        replace_loads(cls)
