"""Flow matching on straight paths, for any model and any shape of data.

Time runs from 0, unit Gaussian noise, to 1, data. Tensors are (batch, ...), and times are (batch,).
"""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from treadle.flowaudio.generation.request import MAX_STEPS

__all__ = ["SOLVERS", "guide", "interpolate", "loss", "sample_times", "solve", "target_velocity"]

SOLVERS = ("euler", "midpoint", "multistep", "adaptive", "corrector")
"""The names that `solve` takes as its `solver`."""

Field = Callable[[Tensor, float], Tensor]


def sample_times(
    count: int,
    *,
    mean: float = 0.0,
    std: float = 1.0,
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Sample training times from a logit-normal distribution: the sigmoid of a Gaussian.

    The defaults favour the middle of the path, where the velocity is hardest to predict.

    Args:
        count: How many times to sample.
        mean: The Gaussian's mean. A negative one moves the times towards the noise.
        std: The Gaussian's standard deviation.
        generator: The random generator, on `device`. By default torch's global one is used.
        device: Where the result is made.

    Returns:
        Times between 0 and 1, (count,).
    """
    _check_finite(mean=mean, std=std)
    if count < 0:
        raise ValueError(f"count must be at least 0, not {count}.")
    return torch.sigmoid(mean + std * torch.randn(count, generator=generator, device=device))


def interpolate(noise: Tensor, data: Tensor, t: Tensor, *, min_sigma: float = 0.0) -> Tensor:
    """Return the point at time `t` on the straight path: `(1 − (1 − min_sigma)·t)·noise + t·data`.

    Args:
        noise: Unit Gaussian noise, shaped as `data`.
        data: Clean samples, (batch, ...).
        t: The time of each item, (batch,), from 0 for noise to 1 for data.
        min_sigma: The standard deviation of the noise that is left at time 1.
    """
    _check_finite(min_sigma=min_sigma)
    t = t.reshape(-1, *[1] * (data.ndim - 1))
    return (1 - (1 - min_sigma) * t) * noise + t * data


def target_velocity(noise: Tensor, data: Tensor, *, min_sigma: float = 0.0) -> Tensor:
    """Return the velocity that a model should predict: `data − (1 − min_sigma)·noise`, the same at every time.

    The arguments are those of `interpolate`.
    """
    _check_finite(min_sigma=min_sigma)
    return data - (1 - min_sigma) * noise


def loss(velocity: Tensor, noise: Tensor, data: Tensor, *, min_sigma: float = 0.0) -> Tensor:
    """Return each item's mean squared error against `target_velocity`, as a float32 tensor of shape (batch,).

    Args:
        velocity: The model's prediction, shaped as `data`.
        noise: The noise that was given to `interpolate`.
        data: The clean samples that were given to `interpolate`.
        min_sigma: The standard deviation of the noise that is left at time 1.
    """
    error = velocity.float() - target_velocity(noise.float(), data.float(), min_sigma=min_sigma)
    return error.square().reshape(len(error), -1).mean(1)


def guide(conditional: Tensor, unconditional: Tensor, strength: float) -> Tensor:
    """Apply classifier-free guidance: `unconditional + strength·(conditional − unconditional)`.

    Args:
        conditional: The velocity predicted with the conditions.
        unconditional: The velocity predicted without them, or with a negative prompt.
        strength: 1 gives `conditional`, and 0 gives `unconditional`. More than 1 follows the conditions more closely.
    """
    _check_finite(strength=strength)
    return torch.lerp(unconditional, conditional, strength)


def solve(
    field: Field,
    x: Tensor,
    *,
    solver: str = "euler",
    steps: int = 25,
    start: float = 0.0,
    end: float = 1.0,
    rtol: float = 1e-7,
    atol: float = 1e-9,
) -> Tensor:
    """Integrate `dx/dt = field(x, t)` from `start` to `end`, and return the last point.

    | `solver` | Method | Order | Calls of `field` a step |
    | --- | --- | --- | --- |
    | `"euler"` | Euler | 1 | 1 |
    | `"midpoint"` | Midpoint | 2 | 2 |
    | `"multistep"` | Adams–Bashforth | 2 | 1 |
    | `"corrector"` | Adams–Bashforth, corrected by the trapezoid rule, on a cosine grid | 2 | 1 |
    | `"adaptive"` | Dormand–Prince 5(4) | 5 | 6 |

    Args:
        field: A function that takes a point and a time, which is a float, and returns the velocity there.
        x: The starting point. For sampling, it is unit Gaussian noise.
        solver: One of the names above. The cosine grid of `"corrector"` takes shorter steps near both ends.
        steps: How many steps to take. `"adaptive"` chooses its own.
        start: The time of `x`.
        end: The time to stop at. With `start=1, end=0`, data is turned back into its noise.
        rtol: The relative tolerance of `"adaptive"`, for the batch as a whole.
        atol: The absolute tolerance of `"adaptive"`.

    Raises:
        ValueError: The adaptive solver met a velocity that is not finite, or did not arrive in 10,000 steps.
    """
    check_solver(solver, steps)
    _check_finite(start=start, end=end, rtol=rtol, atol=atol)
    if solver == "adaptive":
        if min(rtol, atol) < 0 or rtol == atol == 0:
            raise ValueError(f"rtol and atol must be at least 0, and one of them more, not {rtol} and {atol}.")
        return _dormand_prince(field, x, start, end, rtol, atol)
    if solver == "corrector":
        # A trained model's path bends most where it leaves the noise, and where it meets the data.
        shares = ((1 - math.cos(math.pi * i / steps)) / 2 for i in range(steps + 1))
        return _predict_and_correct(field, x, [start + (end - start) * share for share in shares])
    previous = None
    for t, after in pairwise(start + (end - start) * i / steps for i in range(steps + 1)):
        h = after - t
        slope = velocity = field(x, t)
        if solver == "midpoint":
            slope = field(x + h / 2 * velocity, t + h / 2)
        elif solver == "multistep" and previous is not None:
            slope = 1.5 * velocity - 0.5 * previous
        x, previous = x + h * slope, velocity
    return x


def _predict_and_correct(field: Field, x: Tensor, times: list[float]) -> Tensor:
    """Take Adams–Bashforth steps. The velocity at the start of each also corrects the step before, at no cost."""
    last: tuple[Tensor, Tensor, float] | None = None  # The point, the velocity and the length of the step before.
    for t, after in pairwise(times):
        h = after - t
        slope = velocity = field(x, t)
        if last is not None and last[2]:
            last_x, last_velocity, last_h = last
            x = last_x + last_h / 2 * (last_velocity + velocity)
            slope = velocity + h / (2 * last_h) * (velocity - last_velocity)
        x, last = x + h * slope, (x, velocity, h)
    return x


def check_solver(solver: str, steps: int) -> None:
    if solver not in SOLVERS:
        raise ValueError(f"There is no solver {solver!r}; choose from {', '.join(SOLVERS)}.")
    if not 1 <= steps <= MAX_STEPS:
        raise ValueError(f"A solver needs at least one step, and takes {MAX_STEPS:,} at most, not {steps}.")


def _check_finite(**arguments: float) -> None:
    for name, value in arguments.items():
        if isinstance(value, float) and not math.isfinite(value):  # Looking into a tensor would wait for its device.
            raise ValueError(f"{name} must be a finite number, not {value}.")


# Dormand and Prince (1980). The last stage is at the fifth-order solution, so it is also the next step's first.
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0.0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_MAX_ADAPTIVE_STEPS = 10_000


def _dormand_prince(field: Field, x: Tensor, start: float, end: float, rtol: float, atol: float) -> Tensor:
    t, h, first = start, (end - start) / 10, field(x, start)
    for _ in range(_MAX_ADAPTIVE_STEPS):
        final = abs(h) >= abs(end - t)
        h = end - t if final else h
        slopes = [first]
        for weights in _STAGES:
            proposal = x + h * _combine(weights, slopes)
            slopes.append(field(proposal, t + h * math.fsum(weights)))
        allowed = atol + rtol * torch.maximum(x.abs(), proposal.abs())
        error = (h * _combine(_ERROR, slopes) / allowed).square().mean().sqrt().item()
        if not math.isfinite(error):
            raise ValueError(f"The velocity is not finite near t = {t:.4g}.")
        if error <= 1:
            if final:
                return proposal
            t, x, first = t + h, proposal, slopes[-1]
        h *= min(10.0, max(0.2, 0.9 * max(error, 1e-10) ** -0.2))
    raise ValueError(f"The adaptive solver reached only t = {t:.4g} in {_MAX_ADAPTIVE_STEPS} steps. Raise its rtol.")


def _combine(weights: tuple[float, ...], slopes: list[Tensor]) -> Tensor:
    return torch.stack([weight * slope for weight, slope in zip(weights, slopes, strict=True)]).sum(0)
