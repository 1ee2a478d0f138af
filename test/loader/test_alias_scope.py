"""The alias changes results only for the code that was written for the old package."""

import importlib

import pytest

from dataloader2 import DataLoader2
from datapipes._stages import old_behaviour

ROWS = """
from datapipes.iter import IterableWrapper
rows = IterableWrapper([("a.csv", b"x;y\\n\\n1;2\\n")]).parse_csv()
"""


def test_a_module_that_never_names_the_old_package_keeps_its_rows_and_states(tmp_path, monkeypatch):
    (tmp_path / "written_for_ours.py").write_text(ROWS)
    (tmp_path / "written_for_the_old.py").write_text("import torchdata" + ROWS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(old_behaviour, "enabled", True)
    ours, old = (importlib.import_module(f"written_for_{name}").rows for name in ("ours", "the_old"))
    assert list(ours) == [["x", "y"], ["1", "2"]] and list(old) == [["x;y"], [], ["1;2"]]
    state = DataLoader2(ours).state_dict()
    with pytest.raises(ValueError, match=r"install\(old_results=False\)"):
        DataLoader2(old).load_state_dict(state)
    monkeypatch.setattr(old_behaviour, "enabled", False)
    migrated = importlib.reload(importlib.import_module("written_for_the_old")).rows
    assert list(DataLoader2.from_state(state, None, datapipe=migrated)) == list(ours)
