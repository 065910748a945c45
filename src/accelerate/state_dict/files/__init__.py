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
States in files: `write` makes our own folders, and `read` has a reader for each format.

`import accelerate` imports this module, so the functions import the rest when they are called.
"""

from __future__ import annotations

import os
from concurrent.futures import Future
from typing import Any


def write_state_dict(state: Any, path: str | os.PathLike[str], *, blocking: bool = True) -> Future[None] | None:
    """
    Writes a result of [`Accelerator.get_state_dict`] into a folder, as safetensors. Whenever a process is killed or
    the disk fills, [`~utils.read_state_dict`] gives the previous state or the new one, whole. Older saves in the folder
    are removed once a newer one is complete, and no other file is touched.

    Call it on every process. It makes no collective call, so a sharded save is complete only when the last process has
    written its file. It first waits for this process's previous write to `path`.

    Args:
        state (`Any`):
            A state in either form, with the values that [`~utils.flatten_state_dict`] takes. `{}`, which the full form
            leaves on all but the main process, writes nothing.
        path (`str` or `os.PathLike`):
            The folder, which is created if need be. For the sharded form, every process must see the same one.
        blocking (`bool`, *optional*, defaults to `True`):
            If `False`, a thread writes the file, and the interpreter waits for it at exit. The tensors must not change
            meanwhile, so wait for the result before you pass `state` as `out`.

    Returns:
        `concurrent.futures.Future` or `None`: With `blocking=False`, a future that is done when this process's file is
        on the disk. If the write fails, the future has the error, it is logged, and the next write to `path` raises it.

    Raises:
        `OSError`: If the file cannot be written.
        `TypeError`: If a value cannot be stored without a pickle.

    Example:

    ```python
    >>> from accelerate.utils import write_state_dict

    >>> write_state_dict(accelerator.get_state_dict(), "checkpoint")
    >>> writing = write_state_dict(accelerator.get_state_dict(form="sharded"), "checkpoint", blocking=False)
    >>> writing.result()
    ```
    """
    from .write import write

    return write(state, path, blocking)


def read_state_dict(path: str | os.PathLike[str], *, form: str | None = None) -> Any:
    """
    Opens a checkpoint for [`Accelerator.load_from_state_dict`]. The files are mapped, so tensor data is read only when
    it is used, and changing a tensor does not change its file. No code runs from a file.

    Args:
        path (`str` or `os.PathLike`):
            One of these:

            - A folder from [`~utils.write_state_dict`]
            - A safetensors file, or a file from `torch.save`
            - A folder from [`Accelerator.save_model`], or from the `save_pretrained` of transformers or PEFT
            - A folder from [`Accelerator.save_state`], DeepSpeed's `save_checkpoint` or `torch.distributed.checkpoint`
        form (`str`, *optional*):
            With `"full"`, a sharded state is put together in memory, in the layout of the full form. That needs no
            `Accelerator`, no process group and no DeepSpeed. By default the pieces stay in their files.

    Returns:
        `Any`: The state. That of a sharded save has every process's dict, so it loads on any number of processes.

    Raises:
        `FileNotFoundError`: If nothing has been saved yet, and only then.
        `ValueError`: If the checkpoint is damaged, lacks a file, or is of a kind that cannot be read.

    Example:

    ```python
    >>> from contextlib import suppress
    >>> from accelerate.utils import read_state_dict

    >>> with suppress(FileNotFoundError):
    ...     accelerator.load_from_state_dict(read_state_dict("checkpoint"))
    ```
    """
    from .read import read

    return read(path, form)
