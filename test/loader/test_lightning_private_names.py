"""`ExactResume` says so when Lightning lacks a private name that it uses."""

import pytest


@pytest.mark.slow
def test_a_missing_name_is_an_error_before_training(monkeypatch):
    lightning = pytest.importorskip("lightning")
    from dataloader2.lightning import ExactResume

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    ExactResume().setup(trainer, None, "fit")
    monkeypatch.delattr(trainer.fit_loop, "_combined_loader_states_to_load")
    with pytest.raises(
        RuntimeError, match=r"lacks .*_combined_loader_states_to_load.*dataloader2\[lightning\]"
    ):
        ExactResume().setup(trainer, None, "fit")
