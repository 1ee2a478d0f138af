"""The examples for speech and video learn, and resume on another number of ranks."""

import os
import re
from pathlib import Path

import pytest
from test_examples import figures, run

pytestmark = pytest.mark.slow


def needs(path, package):
    missing = not Path(path).exists() and os.environ.get("CI") != "true"
    return pytest.mark.skipif(missing, reason=f"needs Debian's {package}")


@needs("/usr/share/asterisk/sounds/en_US_f_Allison", "asterisk-core-sounds-en and its -wav")
def test_speech_recognition(tmp_path):
    options = tmp_path, "--longest", 1.2, "--epochs", 2, "--workers", 1
    stopped = run("speech_recognition", *options, "--steps", 5, ranks=2)
    finished = run("speech_recognition", *options)
    assert re.search(r"of (\d+) clips, by times heard: \{2: \1\}", finished)
    assert figures("loss", finished)[-1] < figures("loss", stopped)[0] / 2


@needs("/usr/lib/python3/dist-packages/imageio/resources/images/cockatoo.mp4", "python3-imageio")
def test_video_classification(tmp_path):
    options = tmp_path, "--videos", 96, "--workers", 1
    whole = run("video_classification", *options, "--epochs", 1, ranks=2)
    (tmp_path / "checkpoint.pt").unlink()
    run("video_classification", *options, "--steps", 2, ranks=2)
    finished = run("video_classification", *options, "--epochs", 1)
    assert figures("sum to", finished) == figures("sum to", whole) and "96 clips" in finished
    assert figures("accuracy", run("video_classification", *options, "--epochs", 6))[0] > 60
