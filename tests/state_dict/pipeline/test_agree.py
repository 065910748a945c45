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
"""The comparisons between processes are pure functions, so these tests start none."""

import unittest

import pytest
from parameterized import parameterized

from accelerate.state_dict.objects.model import ModelTarget
from accelerate.state_dict.objects.rng import RNGTarget
from accelerate.state_dict.pipeline.agree import (
    Given,
    SavedFacts,
    TargetFacts,
    main_is_source,
    reconcile_ranks,
    require_same_save,
)
from accelerate.state_dict.pipeline.stages import (
    CallFacts,
    ReportFacts,
    align_groups,
    common_groups,
    group_of,
    join_calls,
    join_reports,
)


MODEL, OPTIMIZER = ("model",), ("optimizer",)


def model(**facts):
    return TargetFacts("model", **facts)


def optimizer(**facts):
    return TargetFacts("optimizer", **facts)


class GetTest(unittest.TestCase):
    def test_one_process_makes_a_target_non_reshardable_on_all(self):
        verdict = reconcile_ranks([{OPTIMIZER: optimizer()}, {OPTIMIZER: optimizer(not_reshardable="8 bits")}])
        assert verdict.not_reshardable == {OPTIMIZER: "8 bits"} and verdict.per_process_keys == [OPTIMIZER]

    def test_such_an_optimizer_takes_along_a_model_with_copies(self):
        shared = {OPTIMIZER: optimizer(not_reshardable="8 bits")}
        for steps_copies in (False, True):
            verdict = reconcile_ranks(
                [{**shared, MODEL: model()}, {**shared, MODEL: model(steps_copies=steps_copies)}]
            )
            assert (MODEL in verdict.not_reshardable) == steps_copies

    def test_pieces_that_were_quantized_differently_are_not_joined(self):
        verdict = reconcile_ranks([{MODEL: model(quantization=1)}, {MODEL: model(quantization=2)}])
        assert "quantized their pieces" in verdict.not_reshardable[MODEL]

    def test_stages_merge_their_keys_and_report_clashes(self):
        first = model(names={MODEL: 1}, unsynchronized={(*MODEL, "tied"): 7, (*MODEL, "0.weight"): 1})
        second = model(names={MODEL: 2}, unsynchronized={(*MODEL, "tied"): 7, (*MODEL, "0.weight"): 2})
        verdict = reconcile_ranks([{MODEL: first}, {MODEL: second, ("more", "head"): model()}])
        assert verdict.per_process_keys == [MODEL, (), ("more",)]
        (warning,) = verdict.warnings
        assert "different values for 'model/0.weight', and" in warning

    def test_a_group_that_a_stage_lacks_keeps_its_place(self):
        a, b, c = ({"lr": lr, "params": [f"w{lr}"]} for lr in (1, 2, 3))
        common = common_groups([list(map(group_of, groups)) for groups in ([a, c], [b, c])])
        assert align_groups([b, c], common) == [{"lr": 1, "params": []}, b, c]


def call(*names, may_differ=True, options="", kind=ModelTarget):
    kinds = {(name,): ModelTarget if name.startswith("stage") else kind for name in names}
    return CallFacts("get_state_dict", options, str(names), may_differ, kinds, {path: path[0] for path in kinds})


class CallTest(unittest.TestCase):
    def test_stages_may_each_pass_their_own_model(self):
        kinds, on_some_ranks = join_calls([call("stage0", "head"), call("stage1", "head")])
        assert list(kinds) == [("stage0",), ("head",), ("stage1",)] and on_some_ranks == [("stage0",), ("stage1",)]

    @parameterized.expand(
        [
            ("managed_by_an_engine", call("stage1", may_differ=False)),
            ("other_options", call("stage1", options="form='sharded'")),
            ("per_process_target", call("stage1", "rng", kind=RNGTarget)),
        ]
    )
    def test_any_other_difference_is_refused(self, _, second):
        with pytest.raises(ValueError, match="(?s)different calls.*On process 0: .*stage0.*On process 1: .*stage1"):
            join_calls([call("stage0"), second])


def report(missing=(), unexpected=(), used=()):
    return ReportFacts([MODEL], False, dict.fromkeys(missing), dict.fromkeys(unexpected), set(used), ("model/",))


class LoadTest(unittest.TestCase):
    def test_who_reads(self):
        assert main_is_source([Given.STATE, Given.NONE, Given.EMPTY])
        assert not main_is_source([Given.STATE]) and not main_is_source([Given.STATE] * 2)
        assert not main_is_source([Given.EMPTY] * 2)
        with pytest.raises(ValueError, match="No state was passed on process 2,"):
            main_is_source([Given.STATE, Given.STATE, Given.NONE])
        with pytest.raises(TypeError, match="is `None` on the main process"):
            main_is_source([Given.NONE] * 2)

    def test_only_stages_may_have_their_own_learning_rates(self):
        first = SavedFacts(0, (), values=1, learning_rates=1)
        with pytest.raises(ValueError, match="different learning rates"):
            require_same_save([first, SavedFacts(0, (), values=2, learning_rates=2)])
        (warning,) = require_same_save([first, SavedFacts(0, (), values=2, learning_rates=2, parameters=1)])
        assert "different values" in warning

    def test_a_key_is_unexpected_only_if_no_stage_uses_it(self):
        first = report(unexpected=["model/b", "model/x"], used=["model/a"])
        second = report(missing=["model/c"], unexpected=["model/a", "model/x"], used=["model/b"])
        assert join_reports([first, second], strict=False, has_absent_targets=False) == (["model/c"], ["model/x"])

    def test_one_process_may_not_skip_what_another_loads(self):
        with pytest.raises(ValueError, match="do not agree"):
            join_reports(
                [report(used=["model/a"]), report(missing=["model/a"])], strict=False, has_absent_targets=False
            )
