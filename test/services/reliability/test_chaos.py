from collections import Counter

import chaos


def test_random_faults_leave_the_stream_unchanged(monkeypatch):
    monkeypatch.setattr(chaos, "IMPATIENT", 0.4)
    monkeypatch.setattr(chaos, "EPOCHS", 1)
    counts = Counter()
    chaos.run(0, counts, lambda: chaos.total(counts) < 100)
    assert sum(counts[fault] > 0 for fault in chaos.FAULTS) >= 9, counts
    assert counts["workers replaced"] > 10
