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
"""A model's weights that are tensor subclasses. Their parts are written in place, with no cast."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...errors import StateMismatchError
from ...format import subclass
from ...format.layout import Path, at
from ..report import Report, same_values


def unwrapped(saved: dict[Any, Any], plain: Mapping[str, Any], path: Path) -> dict[Any, Any]:
    """`saved` with the values themselves for each subclass that only wraps them, where the model has `plain` ones."""
    values = {}
    for name in (name for name, value in saved.items() if type(value) is tuple and name in plain):
        try:
            values[name] = subclass.is_record(saved[name]) and subclass.plain_values(saved[name]) or saved[name]
        except StateMismatchError as error:
            raise StateMismatchError(at((*path, name), str(error))) from None
    return {**saved, **values} if values else saved


def with_ties(saved: dict[Any, Any], records: Mapping[str, Any], path: Path, report: Report) -> dict[Any, Any]:
    """A tied weight needs only one of its names."""
    first: dict[int, str] = {}
    for name, record in records.items():
        if name in saved and not subclass.difference(saved[name], record):
            twin = first.setdefault(id(record), name)
            if twin != name and not all(same_values(*pair) for pair in subclass.pair_parts(saved[twin], saved[name])):
                report.mismatch(
                    (*path, name), f"is tied to {twin!r} here, but the state has different values for the two."
                )
    tied = {name: saved[first[id(record)]] for name, record in records.items() if id(record) in first}
    return {**tied, **saved} if tied else saved


def fits(saved: Any, live: Any, path: Path, report: Report) -> bool:
    if why := subclass.difference(saved, live):
        report.mismatch(path, why)
        report.hint("Nothing is quantized or dequantized in a load. Quantize the model as it was when it was saved.")
    return not why
