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
"""A get: each process describes the state that it holds, and then the tensors are gathered."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..api import NOT_GIVEN
from ..format.layout import HEADER, new_header
from ..format.tree import find
from ..geometry.boxes import Shape
from ..geometry.shard import Shard
from ..objects.base import Target
from ..objects.context import GetContext
from ..targets import Targets, open_call
from ..transport.call import Call, without_autograd
from ..transport.gather import gather, union


if TYPE_CHECKING:
    from ...accelerator import Accelerator


class Options(NamedTuple):
    form: str = "full"
    all_processes: bool = False
    trainable_only: bool = False
    dtype: torch.dtype | None = None
    out: Any = None


class BaseGet(GetContext):
    forms: tuple[str, ...] = ("full",)
    open_call = staticmethod(open_call)

    def __init__(self, accelerator: Accelerator, call: Call, targets: Targets, options: Options) -> None:
        super().__init__(accelerator, call, targets.models, options.trainable_only, dtype=options.dtype)
        self.targets, self.options = targets, options
        # This process's state, with a shard in place of each tensor.
        self.state: Any = None

    @classmethod
    @without_autograd()
    def run(
        cls,
        accelerator: Accelerator,
        obj: Any,
        *,
        unwrap: bool,
        form: str | None,
        all_processes: bool | None,
        trainable_only: bool | None,
        dtype: torch.dtype | None,
        out: Any,
    ) -> tuple[Any, list[str]]:
        """The state of `obj`, and the warnings to give."""
        form, all_processes, trainable_only = (
            "full" if form is None else form,
            bool(all_processes),
            bool(trainable_only),
        )
        options = Options(form, all_processes, trainable_only, dtype, None if out is NOT_GIVEN else out)

        def read_arguments(call: Call) -> Targets:
            if not unwrap:
                raise ValueError(
                    "`unwrap=False` takes one model and no other option. All else gives the bare model's names."
                )
            cls.check_options(options)
            return Targets(obj, accelerator)

        words = f"{form=}, {all_processes=}, {trainable_only=}, {dtype=}"
        call, targets = cls.open_call(accelerator, "get_state_dict", words, read_arguments)
        get = cls.described(accelerator, call, targets, options)
        state = get.result()
        call.comm.leave()
        return state, get.warnings

    @classmethod
    def check_options(cls, options: Options) -> None:
        form, dtype, out = options.form, options.dtype, options.out
        if form not in cls.forms:
            raise ValueError(f"`form` must be {' or '.join(map(repr, cls.forms))}, not {form!r}.")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(
                f"`dtype` must be a floating-point `torch.dtype`, such as `torch.bfloat16`, not {dtype!r}."
            )
        if out is not None and not isinstance(out, (Mapping, list, tuple)):
            raise TypeError(f"`out` must be an earlier result of the same call, not a `{type(out).__name__}`.")

    @classmethod
    def described(cls, accelerator: Accelerator, call: Call, targets: Targets, options: Options) -> BaseGet:
        """A get that has its `state`. No data moves."""
        with call.step() as step:
            get = cls(accelerator, call, targets, options)
            get.state = state = get.describe_targets()
            if not isinstance(targets.tree, Target) or targets.tree.has_header:
                state[HEADER] = {**state.get(HEADER, {}), **new_header(get.size), **get.header}
            if get.size > 1:
                step.compare = get.summary()
        get.settle(step.differs)
        return get

    def describe_targets(self) -> Any:
        return self.describe_node(self.targets.tree)

    def describe_node(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {key: self.describe_node(child) for key, child in node.items() if child is not None}
        if isinstance(node, list):
            return [self.describe_node(child) for child in node]
        return None if node is None else self.describe_target(node)

    def describe_target(self, target: Target) -> Any:
        return target.describe(self)

    def summary(self) -> str:
        """What is usually the same on every process. Comparing it costs no collective."""
        return repr([list(find(self.state, target.path)) for target in self.targets.all if target.kind == "model"])

    def settle(self, differs: bool) -> None:
        """Runs on every process, and may communicate. `differs` says whether their summaries did."""
        if differs:
            raise NotImplementedError(
                "The processes' models have different keys, as pipeline stages do, and the state would have only the "
                "main process's. Wrap each in `PerProcess`."
            )

    def unite(self) -> None:
        """Give the main process the entries that only others have."""
        dicts: list[Any] = [{} if (found := find(self.state, path)) is None else found for path in self.scattered]
        union(self.call, dicts, to_all=False)

    def result(self) -> Any:
        self.unite()
        return gather(self.state, self.call, self.options.all_processes, self.options.out)

    @staticmethod
    def kind_of(piece: Any) -> tuple[Shape, torch.dtype] | None:
        """The shape and dtype of the tensor that a value in `state` stands for, if it stands for one."""
        return (piece.shape, piece.dtype) if isinstance(piece, Shard) else None
