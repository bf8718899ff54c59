import math

import pytest
import torch

from treadle.flowaudio import flow_matching

START = torch.tensor([[0.5, -1.0, 2.0]], dtype=torch.float64)


def field(x, t):
    """dx/dt = x·cos(3t), so x(t) = x(0)·exp(sin(3t) / 3)."""
    return x * math.cos(3 * t)


def error(**options):
    return (flow_matching.solve(field, START, **options) - START * math.exp(math.sin(3) / 3)).abs().max().item()


@pytest.mark.parametrize(
    ("solver", "order", "per_step"), [("euler", 1, 1), ("midpoint", 2, 2), ("multistep", 2, 1), ("corrector", 2, 1)]
)
def test_order_and_cost(solver, order, per_step):
    assert math.log2(error(solver=solver, steps=800) / error(solver=solver, steps=1600)) == pytest.approx(
        order, abs=0.1
    )
    times = []
    flow_matching.solve(lambda x, t: times.append(t) or x, START, solver=solver, steps=5)
    assert len(times) == 5 * per_step


def test_adaptive_meets_its_tolerance_at_fifth_order_cost():
    evaluations = {}
    for tolerance in (1e-7, 1e-12):
        assert error(solver="adaptive", rtol=tolerance, atol=tolerance) < 10 * tolerance
        times = evaluations[tolerance] = []
        counted = lambda x, t, times=times: times.append(t) or field(x, t)  # noqa: E731
        flow_matching.solve(counted, START, solver="adaptive", rtol=tolerance, atol=tolerance)
    # Five more digits cost ten times the steps at order 5, and eighteen times at order 4.
    assert 5 < len(evaluations[1e-12]) / len(evaluations[1e-7]) < 12


@pytest.mark.parametrize("solver", flow_matching.SOLVERS)
def test_running_backwards_inverts(solver):
    there = flow_matching.solve(field, START, solver=solver, steps=2000, end=0.4)
    back = flow_matching.solve(field, there, solver=solver, steps=2000, start=0.4, end=0.0)
    assert (there - START).abs().max() > 0.5
    torch.testing.assert_close(back, START, atol=1e-3, rtol=0)


def test_adaptive_stops_at_a_velocity_that_is_not_finite():
    with pytest.raises(ValueError, match="not finite"):
        flow_matching.solve(lambda x, t: x * math.nan, START, solver="adaptive")


@pytest.mark.parametrize("min_sigma", [0.0, 0.1])
def test_the_target_is_the_derivative_of_the_path(min_sigma, device):
    noise, data = torch.randn(2, 4, 5, 3, generator=torch.Generator().manual_seed(0)).to(device)
    start, middle, end = (
        flow_matching.interpolate(noise, data, torch.full((4,), t, device=device), min_sigma=min_sigma)
        for t in (0.0, 0.25, 1.0)
    )
    torch.testing.assert_close(start, noise)
    torch.testing.assert_close(end, data + min_sigma * noise)
    offsets = torch.arange(4.0, device=device)
    velocity = (middle - start) / 0.25 + offsets[:, None, None]
    torch.testing.assert_close(flow_matching.loss(velocity, noise, data, min_sigma=min_sigma), offsets**2)


def test_times_are_logit_normal():
    logits = flow_matching.sample_times(20_000, mean=0.5, std=2, generator=torch.Generator().manual_seed(0)).logit()
    assert (logits.mean().item(), logits.std().item()) == pytest.approx((0.5, 2), abs=0.05)


@pytest.mark.parametrize(("strength", "expected"), [(0, 1), (0.5, 2), (1, 3), (4.5, 10)])
def test_guidance_holds_below_one_too(strength, expected):
    assert flow_matching.guide(torch.tensor(3.0), torch.tensor(1.0), strength) == expected
