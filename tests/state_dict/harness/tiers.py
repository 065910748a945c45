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
Splits the cases of one test between the tiers. A test that is slow as a whole takes Accelerate's `@slow`.

The quick tier has every engine once and every feature once. So a feature's quick case is on the engine where it is
hardest, and its other engines are slow. So is whatever compiles an op or downloads a model.
"""

import inspect

from parameterized import parameterized

from accelerate.test_utils.testing import slow


def tiered(cases, *, quick):
    """Like `parameterized.expand(cases)`, with `@slow` on each case that is not in `quick`."""
    cases = list(cases)
    if unknown := [case for case in quick if case not in cases]:
        raise ValueError(f"{unknown} are not among the cases {cases}.")

    def expand(test):
        tests, namespace = {}, inspect.currentframe().f_back.f_locals
        parameterized.expand(cases, namespace=tests)(test)
        for case, (name, function) in zip(cases, tests.items(), strict=True):
            namespace[name] = function if case in quick else slow(function)

    return expand
