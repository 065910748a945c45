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
"""Comparison of nested states."""

from collections.abc import Mapping

import torch


# For fp32 runs that add the same numbers in another order, such as an engine and plain torch. A resume is compared
# with no tolerance.
ROUNDING = {"rtol": 1e-4, "atol": 1e-6}


def assert_same(actual, expected, *, rtol=0, atol=0, path="state"):
    """
    Asserts that two nested states have the same keys, types, dtypes, shapes and values, naming the first path where
    they differ. Floats must have the same bits unless a tolerance is given, as in `assert_same(a, b, **ROUNDING)`.
    Devices, the order of keys and the class of a mapping are not compared.
    """
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        missing = [key for key in expected if key not in actual]
        unexpected = [key for key in actual if key not in expected]
        assert not missing and not unexpected, f"{path}: missing keys {missing}, unexpected keys {unexpected}"
        for key in expected:
            assert_same(actual[key], expected[key], rtol=rtol, atol=atol, path=f"{path}[{key!r}]")
    elif isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        _assert_same_tensor(actual.detach().cpu(), expected.detach().cpu(), rtol, atol, path)
    elif type(actual) is not type(expected):
        raise AssertionError(f"{path}: {type(actual).__name__} is not {type(expected).__name__}")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), f"{path}: length {len(actual)} is not {len(expected)}"
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, rtol=rtol, atol=atol, path=f"{path}[{index}]")
    elif isinstance(expected, (float, complex)):
        # `repr` is exact, tells -0.0 from 0.0, and makes NaN equal to itself.
        close = (rtol or atol) and abs(actual - expected) <= atol + rtol * abs(expected) < float("inf")
        assert close or repr(actual) == repr(expected), f"{path}: {actual!r} is not {expected!r}"
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"


def _assert_same_tensor(actual, expected, rtol, atol, path):
    assert actual.dtype == expected.dtype, f"{path}: dtype {actual.dtype} is not {expected.dtype}"
    assert actual.shape == expected.shape, f"{path}: shape {tuple(actual.shape)} is not {tuple(expected.shape)}"
    if torch.equal(_bytes(actual), _bytes(expected)):
        return
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, msg=lambda details: f"{path}: {details}")
    assert rtol or atol, f"{path}: equal values with different bits"


def _bytes(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1)).view(torch.uint8)
