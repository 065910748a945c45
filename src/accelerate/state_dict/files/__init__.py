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
States in files, on a disk or in object storage.

    write.py, commit.py, folder.py   how a save gets into a folder so that no kill loses it, and how it is found again
    read.py                          picks the reader: `own.py` for our folders, and a module for each other format
    contents.py, safetensors_io.py   what one of our files holds
    storage.py, remote.py, blocks.py local and remote files, and their checksums

`import accelerate` imports this module, so the functions import the rest when they are called.
"""

from __future__ import annotations

import os
from concurrent.futures import Future
from typing import Any

# At once, so that its exit handler runs after those of the program.
from . import job


def write_state_dict(state: Any, path: str | os.PathLike[str], *, blocking: bool = True) -> Future[None] | None:
    """
    Writes a result of [`Accelerator.get_state_dict`] into a folder, as safetensors with checksums. Whenever a process is
    killed or the storage fails, [`~utils.read_state_dict`] gives the previous state or the new one, whole. Older saves in
    the folder are removed once a newer one is complete, and no other file is touched.

    Call it on every process. It makes no collective call, so a sharded save is complete only when the last process has
    written its file. It first waits for this process's previous write to `path`.

    In the full form only the main process writes, while the others wait in their next collective. So a blocking write
    must fit in the process group's timeout.

    Args:
        state (`Any`):
            A state in either form, with the values that [`~utils.flatten_state_dict`] takes. `{}`, which the full form
            leaves on all but the main process, writes nothing.
        path (`str` or `os.PathLike`):
            The folder, which is created if need be, or an fsspec URL such as `"s3://bucket/run"`. For the sharded form,
            every process must see the same one.
        blocking (`bool`, *optional*, defaults to `True`):
            If `False`, a thread writes the file, and the interpreter waits for it at exit. Tensors that are not a
            snapshot from `get_state_dict` are copied first. Do not change a snapshot yourself while it is written. A get
            that is given it as `out` waits for the write.

    Returns:
        `concurrent.futures.Future` or `None`: With `blocking=False`, a future that is done when this process's file is
        stored. If the write fails, the error is logged and the future has it. Unless you take it from there, the next
        write to `path` raises it, or else the process exits with status 1.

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


def read_state_dict(path: str | os.PathLike[str], *, form: str | None = None, weights_only: bool = True) -> Any:
    """
    Opens a checkpoint for [`Accelerator.load_from_state_dict`]. Tensor data is read only when it is used, and is then
    compared with its checksums. Changing a tensor does not change its file.

    Args:
        path (`str` or `os.PathLike`):
            A path or an fsspec URL of one of these:

            - A folder from [`~utils.write_state_dict`], or a folder of those that are named `step_<n>`
            - A safetensors file, or a file from `torch.save`
            - A folder from [`Accelerator.save_model`], or from the `save_pretrained` of transformers, diffusers or PEFT
            - A folder from [`Accelerator.save_state`], DeepSpeed's `save_checkpoint` or `torch.distributed.checkpoint`
            - A `checkpoint-<step>` folder from the `Trainer` of transformers
        form (`str`, *optional*):
            With `"full"`, every tensor is read and put together in memory. That needs no `Accelerator`, no process group
            and no DeepSpeed. By default a tensor that lies in pieces, or at a URL, stays there as a `StoredTensor`.
        weights_only (`bool`, *optional*, defaults to `True`):
            As in `torch.load`, `False` lets the pickles in another tool's checkpoint run code, so pass it only for files
            that you trust. Before torch 2.10, no pickle is opened without it. Our own folders have no pickles.

    Returns:
        `Any`: The state. That of a folder has the layout of the full form, however it was saved.

    Raises:
        `FileNotFoundError`: If nothing has been saved yet, and only then.
        [`~utils.DamagedCheckpointError`]: If the checkpoint is damaged or lacks a file.
        `ValueError`: If it is of a kind that cannot be read.
        `OSError`: If the storage fails or is absent.

    Example:

    ```python
    >>> from contextlib import suppress
    >>> from accelerate.utils import read_state_dict

    >>> with suppress(FileNotFoundError):
    ...     accelerator.load_from_state_dict(read_state_dict("checkpoint"))
    ```
    """
    from .read import read

    return read(path, form, weights_only).state
