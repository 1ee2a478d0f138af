"""The noise scale, the step-time model and the search, each against a known answer."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from regression_task import Clock, endless_chunks, loss_of, make_model, make_samples, noise_scale, train
from torch.optim import SGD

from dataloader2.training import AdaptiveBatchSize
from dataloader2.training._planning import Layout, Shape, StepTimes, search


def frozen_run(clock, steps, loader=None, offset=1.0, **options):
    model = make_model(offset)
    optimizer = SGD(model.parameters(), lr=0.0)
    adapt = AdaptiveBatchSize(model, optimizer, 8, 2048, (8, 512), decide_every=20, clock=clock, **options)
    history = train(adapt, model, optimizer, loader or endless_chunks(8), clock, lambda n: n == steps)
    return adapt, [plan.batch_size for plan, _ in history]


@pytest.mark.parametrize(("micro", "passes"), [(32, 2), (16, 4), (64, 1)])
def test_noise_scale_matches_the_closed_form(micro, passes):
    model = make_model()
    optimizer = SGD(model.parameters(), lr=0.0)
    adapt = AdaptiveBatchSize(model, optimizer, 64, 64, (micro, micro), smoothing=0.999)
    assert adapt.noise_scale is None
    train(adapt, model, optimizer, make_samples(64 * 500).split(micro))
    assert adapt.plan.accumulation_steps == passes
    assert adapt.noise_scale == pytest.approx(noise_scale(1.0), rel=0.1)


@pytest.mark.parametrize("fixed", [0.01, 0.09])
def test_search_lands_near_the_optimum_and_at_most_doubles(fixed):
    adapt, sizes = frozen_run(Clock(fixed=fixed, per_sample=1e-4), 240)
    best = math.sqrt(noise_scale(1.0) * fixed / 1e-4)

    def goodput(size):
        return size / (fixed + 1e-4 * size) / (noise_scale(1.0) + size)

    assert best / 2 < sizes[-1] < best * 2
    assert goodput(sizes[-1]) > 0.93 * goodput(best)
    assert len(set(sizes[-80:])) == 1
    changes = [(index + 1, b / a) for index, (a, b) in enumerate(itertools.pairwise(sizes)) if a != b]
    assert all(index % 20 == 0 and ratio <= 2 for index, ratio in changes)
    assert adapt.plan.accumulation_steps == 2


def test_without_a_fixed_cost_it_settles_on_the_base_size():
    _, sizes = frozen_run(Clock(per_sample=1e-4), 200, offset=2.0)
    assert max(sizes) > 8 and set(sizes[-100:]) == {8}


def test_without_noise_it_never_leaves_the_base_size():
    adapt, sizes = frozen_run(Clock(fixed=1.0, per_sample=1e-4), 100, [make_samples(8)] * 100)
    assert set(sizes) == {8} and adapt.noise_scale == pytest.approx(0, abs=1e-9)


def test_waiting_for_data_counts_and_a_rare_validation_does_not():
    def slow_source(clock):
        for index, chunk in enumerate(endless_chunks(8)):
            clock.now += 4.0 * (index % 4 == 0)  # In bursts, as from four workers.
            yield chunk

    clock = Clock(fixed=0.01, per_sample=1e-4)
    assert frozen_run(clock, 200, offset=2.0)[1][-1] >= 32
    assert frozen_run(clock, 200, slow_source(clock), offset=2.0)[1][-1] == 8

    def validate(steps):
        clock.now += 100.0 * (steps % 20 == 7)
        return steps == 200

    clock, model = Clock(per_sample=1e-4), make_model(2.0)
    optimizer = SGD(model.parameters(), lr=0.0)
    adapt = AdaptiveBatchSize(model, optimizer, 8, 2048, (8, 512), decide_every=20, clock=clock)
    train(adapt, model, optimizer, endless_chunks(8), clock, validate)
    assert adapt.plan.batch_size == 8


def test_closed_loop_reaches_the_target_in_half_the_virtual_time():
    def seconds(**options):
        clock, model = Clock(fixed=0.01, per_sample=1e-4), make_model(offset=10.0)
        optimizer = SGD(model.parameters(), lr=0.004)
        adapt = AdaptiveBatchSize(model, optimizer, 8, 2048, (8, 1024), clock=clock, **options)
        train(adapt, model, optimizer, endless_chunks(8), clock, lambda n: model.weight.norm() < 0.12)
        return clock.now

    assert seconds(decide_every=20) < seconds(schedule={}) / 2


@pytest.mark.parametrize("passes", [1, 2])
def test_loss_scaling_and_overflow_leave_the_estimate_alone(passes):
    def estimate(scaler, poisoned=()):
        model = make_model(dtype=torch.float32)
        optimizer = SGD(model.parameters(), lr=0.0)
        micro = 64 // passes
        adapt = AdaptiveBatchSize(model, optimizer, 64, 64, (micro, micro), scaler=scaler, decide_every=10)
        for index, step in enumerate(adapt.steps(make_samples(64 * 60, dtype=torch.float32).split(micro))):
            optimizer.zero_grad()
            for batch in step:
                with torch.autocast("cpu", torch.bfloat16, enabled=scaler.is_enabled()):
                    loss = loss_of(model, batch) * (math.inf if index in poisoned else 1)
                scaler.scale(loss * step.weight).backward()
            scaler.unscale_(optimizer)
            if scaler.is_enabled():
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
        return adapt.noise_scale

    plain = estimate(torch.amp.GradScaler("cpu", enabled=False))
    assert estimate(torch.amp.GradScaler("cpu", growth_interval=3)) == pytest.approx(plain, rel=0.01)
    assert estimate(torch.amp.GradScaler("cpu"), poisoned={15}) == pytest.approx(plain, rel=0.1)


@pytest.mark.parametrize("passes", [1, 2])
def test_sparse_gradients_give_the_dense_estimate(passes):
    def estimate(sparse):
        torch.manual_seed(0)
        model = torch.nn.Embedding(6, 3, sparse=sparse)
        optimizer = SGD(model.parameters(), lr=0.01)
        adapt = AdaptiveBatchSize(model, optimizer, 8 * passes, 8 * passes, (8, 8), decide_every=5)
        for step in adapt.steps(torch.randint(6, (30, 8))):
            optimizer.zero_grad()
            for batch in step:
                (model(batch).square().mean() * step.weight).backward()
            optimizer.step()
        return adapt.noise_scale

    assert 0 < estimate(True) == pytest.approx(estimate(False), rel=1e-4)


def test_step_times_are_recovered_and_follow_a_change():
    shapes = [Shape(8, 1), Shape(8, 2), Shape(32, 2), Shape(64, 3)]
    times = StepTimes()
    for fixed, rounds in [(0.01, 1), (0.1, 10)]:
        for shape in shapes * rounds:
            times.add(shape, fixed + shape.passes * (0.002 + 1e-4 * shape.micro))
        assert times.fit(shapes[-1])(Shape(256, 4)) == pytest.approx(fixed + 4 * 0.0276, rel=0.01)


def test_a_larger_batch_is_never_predicted_to_take_less_time():
    times = StepTimes()
    times.add(Shape(8, 2), 2.0)
    times.add(Shape(16, 2), 1.0)
    seconds = times.fit(Shape(16, 2))
    assert seconds(Shape(1024, 2)) >= seconds(Shape(16, 2)) > 0


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    *(st.integers(1, top) for top in (8, 4, 24, 40, 100, 300)),
    st.sampled_from([0.0, 50.0, math.inf]),
)
def test_every_shape_meets_every_bound(chunk, replicas, low, more, base, extra, scale):
    layout = Layout(chunk, replicas, (low, low + more - 1), base, base + extra - 1, split=replicas == 1)
    allowed = {
        Shape(micro, passes)
        for micro in range(low, low + more)
        for passes in range(1, layout.largest // (micro * replicas) + 1)
        if micro % chunk == 0 and replicas * micro * passes >= base
    }
    assert layout.feasible == bool(allowed)
    if allowed:
        first = layout.nearest(base, split=False)
        assert layout.size(first) == min(map(layout.size, allowed))
        assert set(layout.candidates) <= allowed
        assert search(layout, first, lambda shape: 10 + shape.passes * shape.micro, scale) in allowed
