"""The alias changes the results of the stages that are built after it, and a state knows which it had."""

import pytest

from dataloader2 import DataLoader2
from datapipes._stages import old_behaviour
from datapipes.iter import IterableWrapper


def rows():
    return IterableWrapper([("a.csv", b"x;y\n\n1;2\n")]).parse_csv()


def test_a_stage_keeps_the_behaviour_that_it_was_built_with(monkeypatch):
    ours = rows()
    monkeypatch.setattr(old_behaviour, "enabled", True)
    old = rows()
    assert list(ours) == [["x", "y"], ["1", "2"]] and list(old) == [["x;y"], [], ["1;2"]]
    state = DataLoader2(ours).state_dict()
    with pytest.raises(ValueError, match=r"install\(old_results=False\)"):
        DataLoader2(old).load_state_dict(state)
    monkeypatch.setattr(old_behaviour, "enabled", False)
    assert list(DataLoader2.from_state(state, None, datapipe=rows())) == list(ours)
