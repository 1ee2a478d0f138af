"""Property tests that try a few examples in every run, and many in the full one."""

import pytest
from hypothesis import Phase, given, settings


def generated(few, many, *strategies):
    def decorate(test):
        @pytest.mark.slow
        @pytest.mark.parametrize("examples", [few, pytest.param(many, marks=pytest.mark.full)])
        def run(examples):
            settings(max_examples=examples, phases=[Phase.generate])(given(*strategies)(test))()

        return run

    return decorate
