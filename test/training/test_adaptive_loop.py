"""AdaptiveBatchSize on one process: samples, rates, state and misuse."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from regression_task import Clock, loss_of, make_model, make_samples, train
from torch.optim import SGD, Adam
from torch.testing import assert_close
from torch.utils.data import default_collate

from dataloader2.training import AdaptiveBatchSize, BatchPlan

FIXTURES = Path(__file__).parent / "fixtures"


def setup(base=8, largest=64, micro=(4, 16), optimizer_class=SGD, **options):
    model = make_model()
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    return AdaptiveBatchSize(model, optimizer, base, largest, micro, **options), model, optimizer


def test_a_ramp_up_trains_like_a_plain_loop_with_those_sizes():
    adapt, model, optimizer = setup(schedule={0: 4, 2: 12, 3: 48}, lr_rule="none")
    samples = make_samples(4 + 4 + 12 + 48 + 21)
    history = train(adapt, model, optimizer, samples.split(4))
    assert [[len(batch) for batch in step] for _, step in history] == [[4], [4], [12], [16] * 3, [16, 5]]
    assert torch.equal(torch.cat([batch for _, step in history for batch in step]), samples)

    plain = make_model()
    for batch in samples.split([4, 4, 12, 48, 21]):
        plain.weight.data -= 0.01 * torch.autograd.grad(loss_of(plain, batch), plain.weight)[0]
    assert_close(model.weight, plain.weight, rtol=0, atol=1e-14)


def test_nothing_is_read_ahead_and_nothing_is_lost_while_the_size_changes():
    clock = Clock(fixed=1.0)
    adapt, model, optimizer = setup(decide_every=7, clock=clock)
    samples = make_samples(1003)
    sizes = set()
    for _ in range(2):
        delivered, trained = [], []
        for step in adapt.steps(delivered.append(chunk) or chunk for chunk in samples.split(4)):
            optimizer.zero_grad()
            for batch in step:
                (loss_of(model, batch) * step.weight).backward()
                trained.append(batch)
            clock.now += 1
            sizes.add(adapt.plan.batch_size)
            assert sum(map(len, delivered)) == sum(map(len, trained))
        assert torch.equal(torch.cat(trained), samples)
    assert len(sizes) >= 3


@pytest.mark.parametrize(
    ("rule", "optimizer_class", "factor"),
    [
        ("auto", SGD, lambda gain: gain),
        ("auto", Adam, lambda gain: gain**0.5),
        ("adascale", Adam, lambda gain: gain),
        ("sqrt", SGD, lambda gain: 2),
        ("linear", SGD, lambda gain: 4),
        ("none", SGD, lambda gain: 1),
    ],
)
def test_the_rate_is_scaled_during_the_step_only(rule, optimizer_class, factor):
    rates = []

    class Recording(optimizer_class):
        def step(self):
            rates.append(self.param_groups[0]["lr"])
            super().step()

    adapt, model, optimizer = setup(
        schedule={0: 32}, lr_rule=rule, optimizer_class=Recording, decide_every=20
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    train(adapt, model, optimizer, make_samples(32 * 22 + 4).split(4), stop=lambda n: scheduler.step())
    gain = 4 * (adapt.noise_scale + 8) / (adapt.noise_scale + 32)
    assert 1.5 < gain < 4
    assert adapt.plan.lr_factor == pytest.approx(factor(gain))
    assert rates[21] == pytest.approx(0.01 * 0.9**21 * factor(gain))
    assert rates[22] == pytest.approx(0.01 * 0.9**22)  # Four samples do not get the rate of 32.
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.9**23)
    short = 0.5 * (adapt.noise_scale + 8) / (adapt.noise_scale + 4)
    assert adapt.progress == pytest.approx(20 + 2 * gain + short)


def test_a_subclass_that_calls_its_parents_step_is_scaled_once():
    class Child(SGD):
        def step(self):
            super().step()

    weights = []
    for optimizer_class in (SGD, Child):
        adapt, model, optimizer = setup(schedule={0: 32}, lr_rule="linear", optimizer_class=optimizer_class)
        train(adapt, model, optimizer, make_samples(64).split(4))
        weights.append(model.weight)
    assert torch.equal(*weights)


def test_leaving_the_loop_removes_the_hooks_and_restores_the_rate():
    adapt, model, optimizer = setup(schedule={0: 32}, lr_rule="linear")
    with pytest.raises(ZeroDivisionError):
        for _ in adapt.steps(make_samples(64).split(4)):
            optimizer.step(lambda: 1 / 0)
    assert optimizer.param_groups[0]["lr"] == 0.01
    assert not model.weight._backward_hooks and not optimizer._optimizer_step_pre_hooks


def test_nested_batches_are_joined_as_if_collated_whole():
    samples = [{"x": (torch.full((2,), i), i), "name": f"n{i}", "pair": ("a", 0.5)} for i in range(8)]
    extra = {"split": "train", "none": None}
    chunks = [{**default_collate(samples[i : i + 4]), "ids": np.arange(i, i + 4), **extra} for i in (0, 4)]
    ((joined,),) = [list(step) for step in setup()[0].steps(chunks)]
    whole = default_collate(samples)
    assert_close(joined["x"], whole["x"])
    assert (joined["name"], joined["pair"][0]) == (whole["name"], whole["pair"][0])
    assert joined["ids"].tolist() == list(range(8))
    assert (joined["split"], joined["none"]) == ("train", None)


def test_own_join_and_count():
    steps = setup()[0].steps(["abcd", "efgh", "ij"], join="".join, count=len)
    assert [list(step) for step in steps] == [["abcdefgh"], ["ij"]]


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([{"x": torch.ones(4, 2)}, {"x": torch.ones(4, 3)}], r"join batch\['x'\].*\(2,\), \(3,\).*join="),
        ([(torch.ones(4), 1), (torch.ones(4), 2)], r"batch\[1\].*not always 1"),
        ([{"x": torch.ones(4)}, {"y": torch.ones(4)}], r"fields are not always \['x'\]"),
        ([(torch.ones(4), torch.ones(3))], r"lengths \[3, 4\].*count="),
        ([7], "type int: it holds no tensor"),
        ([torch.ones(4), torch.ones(5)], "5 samples but the first had 4"),
        ([torch.ones(32)], r"loader's batches of 32 within micro_batch_range=\(4, 16\)"),
    ],
)
def test_unusable_batches(chunks, message):
    with pytest.raises(ValueError, match=message):
        [list(step) for step in setup()[0].steps(chunks)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"base": 0}, ValueError, "base_batch_size must be at least 1, got 0"),
        ({"base": 8.0}, TypeError, "base_batch_size must be an integer, got 8.0"),
        ({"largest": 4}, ValueError, "max_batch_size=4 must be at least 8"),
        ({"micro": 16}, TypeError, r"\(smallest, largest\), got 16"),
        ({"micro": (16, 4)}, ValueError, r"\(smallest, largest\), got \(16, 4\)"),
        ({"micro": (128, 256)}, ValueError, "No batch size from 8 to 64"),
        ({"lr_rule": "cubic"}, ValueError, "adascale.*got 'cubic'"),
        ({"decide_every": 0}, ValueError, "decide_every"),
        ({"smoothing": 1}, ValueError, "smoothing"),
        ({"schedule": [8, 16]}, TypeError, "first step: batch size"),
        ({"schedule": {5: 128}}, ValueError, "at least 128, a size in the schedule"),
        ({"optimizer_class": lambda params, lr: object()}, TypeError, "pass the inner optimizer"),
        ({"optimizer_class": lambda _, lr: SGD(make_model().parameters())}, ValueError, "trains none"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        setup(**options)


def test_a_scheduled_size_that_the_chunks_cannot_make_is_reported():
    with pytest.warns(UserWarning, match="asks for 21 samples.* is 20"):
        train(*setup(schedule={0: 21}), make_samples(40).split(4))


def test_misuse_says_what_to_call():
    adapt, model, optimizer = setup(micro=(4, 4))
    chunks = make_samples(32).split(4)
    with pytest.raises(RuntimeError, match=r"no plan before the first batch.*adapt\.steps\(loader\)"):
        _ = adapt.plan
    for misuse, message in [
        (lambda step: None, "Cannot start the next step"),
        (lambda step: step.weight, "Read it inside the loop"),
        (lambda step: [list(step), list(step)], "iterated once"),
        (lambda step: [optimizer.step() for _ in step], r"Cannot call optimizer\.step\(\)"),
        (lambda step: [adapt.state_dict() for _ in step], "Cannot take a state"),
        (
            lambda step: [loss_of(model, batch).backward() for batch in step],
            r"not multiplied by step\.weight",
        ),
    ]:
        with pytest.raises(RuntimeError, match=message):
            for step in adapt.steps(chunks):
                misuse(step)
    with pytest.raises(RuntimeError, match="inside its own turn"):
        list(next(adapt.steps(chunks)))


def test_steps_with_two_gradients_in_a_micro_batch_give_no_noise_scale():
    model = torch.nn.Linear(2, 1)
    adapt = AdaptiveBatchSize(model, torch.optim.SGD(model.parameters(), 0.1), 8, 64, (4, 4), decide_every=2)
    with pytest.warns(UserWarning, match="two gradients in one micro-batch"):
        for step in adapt.steps(torch.randn(64, 2).split(4)):
            for batch in step:
                (model(batch).square().mean() * step.weight).backward()
                (model(batch).square().mean() * step.weight).backward()
    assert (adapt.noise_scale, adapt.plan.batch_size, adapt.plan.lr_factor) == (None, 8, 1)


def test_a_resumed_run_keeps_its_plan_its_estimates_and_every_sample():
    def start():
        clock = Clock(fixed=1.0, per_sample=0.01)
        return setup(micro=(4, 4), largest=256, decide_every=5, clock=clock), clock

    chunks = make_samples(4001).split(4)
    whole, clock = start()
    expected = train(*whole, chunks, clock)

    (first, clock), rest = start(), iter(chunks)
    history = train(*first, rest, clock, stop=lambda n: n == 16)
    file = io.BytesIO()
    torch.save([part.state_dict() for part in first], file)
    second, clock = start()
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(state)
    assert second[0].plan == first[0].plan and second[0].plan.batch_size > 8
    assert (second[0].noise_scale, second[0].progress) == (first[0].noise_scale, first[0].progress)
    history += train(*second, rest, clock)
    assert [plan for plan, _ in history[:20]] == [plan for plan, _ in expected[:20]]
    assert torch.equal(torch.cat([batch for _, step in history for batch in step]), torch.cat(chunks))


def test_a_resume_with_only_the_short_batch_left_keeps_the_size():
    state = torch.load(FIXTURES / "adaptive_batch_size_v1.pt", weights_only=True)
    for micro in [(4, 16), (16, 16)]:
        run = setup(micro=micro)
        run[0].load_state_dict(state)
        assert [len(step[0]) for _, step in train(*run, [make_samples(3)])] == [3]
        assert train(*run, make_samples(64).split(4))[0][0].batch_size == 32


def test_a_resume_obeys_new_bounds():
    run = setup(largest=16, micro=(4, 4))
    run[0].load_state_dict(torch.load(FIXTURES / "adaptive_batch_size_v1.pt", weights_only=True))
    plan = train(*run, make_samples(16).split(4))[0][0]
    assert (plan.micro_batch_size, plan.accumulation_steps) == (4, 4)


def test_a_state_of_format_1_still_loads_and_a_damaged_one_does_not():
    state = torch.load(FIXTURES / "adaptive_batch_size_v1.pt", weights_only=True)
    adapt = setup()[0]
    adapt.load_state_dict(state)
    assert adapt.plan == BatchPlan(16, 2, 32, pytest.approx(3.859, abs=1e-3))
    assert (adapt.noise_scale, adapt.progress) == pytest.approx((650.12, 48.67), abs=1e-2)
    for damaged, message in [
        ({**state, "version": 2, "new": 1}, "format version 2"),
        ({**state, "base_batch_size": 16}, "saved with base_batch_size=16, not 8"),
        ({**state, "steps": 0, "noise": (1.0,)}, "damaged"),
        ({**state, "progress": float("nan")}, "damaged"),
        ({**state, "timings": ((8, 1, 0.0, 1.0),)}, "damaged"),
        ({"epoch": 3}, r"Expected what .* got \['epoch'\]"),
        (None, "got NoneType"),
    ]:
        with pytest.raises(ValueError, match=message):
            adapt.load_state_dict(damaged)
        assert adapt.state_dict() == state
