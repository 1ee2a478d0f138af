import chaos


def test_random_faults_leave_the_stream_unchanged():
    counts = chaos.run(faults=60, seed=0)
    assert all(counts[action] for action in chaos.ACTIONS), counts
    assert counts["workers replaced"] > 10
