"""Several processes, over gloo."""

import pytest

from ranks import scenarios


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.data_parallel_overlaps_backward,
        scenarios.data_parallel_fails_as_in_eager,
        scenarios.fully_sharded,
        scenarios.llama_in_two_stages,
        scenarios.stages_of_different_kinds,
    ],
)
@pytest.mark.sampled(6)
def test_two_processes(run_ranks, scenario):
    assert run_ranks(scenario) == [0, 0]


def test_three_stages_survive_errors_and_notice_a_death(run_ranks):
    assert run_ranks(scenarios.errors_and_a_death, count=3) == [0, 0, scenarios.DIED]
