"""From a distorted image back to rays, for OpenCV's two models. Points are (right, down) at unit focal length.

A model is a polynomial fitted inside an image. Further out it may fold back, and give a pixel a second ray, or a first
one that the lens does not have. So the search never passes the first fold.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

# Of Newton's method. Real lenses need about five, and the pixels next to a fold the rest.
ITERATIONS = 14
# Of the focal length: a hundredth of a pixel in a thousand.
TOLERANCE = 1e-5


def _series(coefficients: Sequence[float], square: Tensor) -> tuple[Tensor, Tensor]:
    """1 + k1 s + k2 s**2 + ..., and its derivative."""
    value, slope = torch.zeros_like(square), torch.zeros_like(square)
    for coefficient in (*coefficients[::-1], 1.0):
        value, slope = value * square + coefficient, slope * square + value
    return value, slope


def _radial_terms(coefficients: Sequence[float]) -> tuple[Sequence[float], Sequence[float]]:
    """Those of the numerator, and of the denominator."""
    return (*coefficients[:2], *coefficients[4:5]), coefficients[5:]


def _first_fold(top: Sequence[float], bottom: Sequence[float] = ()) -> float:
    """The least r at which r * top(r**2) / bottom(r**2) stops rising or has a pole."""
    with np.errstate(all="ignore"):
        above, below = Polynomial((1.0, *top)), Polynomial((1.0, *bottom))
        rate = above * below + Polynomial((0, 2)) * (above.deriv() * below - above * below.deriv())
    if not np.isfinite(rate.coef).all():
        return 0.0
    # In 1 / r**2, whose leading coefficient is 1 however small the others are.
    roots = np.r_[np.roots(rate.coef), np.roots(below.coef)]
    largest = roots.real[roots.imag == 0].max(initial=0.0)
    return float(largest**-0.5) if largest else math.inf


def radial_tangential_reach(coefficients: Sequence[float]) -> float:
    """The angle from the axis up to which the model holds."""
    return math.atan(_first_fold(*_radial_terms(coefficients)))


def fisheye_reach(coefficients: Sequence[float]) -> float:
    return min(_first_fold(coefficients), math.pi)


def undo_radial_tangential(
    right: Tensor, down: Tensor, coefficients: Sequence[float], reach: float
) -> tuple[Tensor, Tensor]:
    """Directions [..., 3] in the sensor frame, and where there is one within `reach` of the axis."""
    (numerator, denominator), (p1, p2), fold = _radial_terms(coefficients), coefficients[2:4], math.tan(reach)
    inward = (fold / 2 / torch.hypot(right, down)).clamp(max=1)
    x, y = right * inward, down * inward
    for _ in range(ITERATIONS):
        square = x * x + y * y
        (top, top_slope), (bottom, bottom_slope) = _series(numerator, square), _series(denominator, square)
        gain = top / bottom
        slope = (top_slope - gain * bottom_slope) / bottom
        error_x = x * gain + 2 * p1 * x * y + p2 * (square + 2 * x * x) - right
        error_y = y * gain + 2 * p2 * x * y + p1 * (square + 2 * y * y) - down
        xx, yy = gain + 2 * x * x * slope + 2 * p1 * y + 6 * p2 * x, gain + 2 * y * y * slope + 6 * p1 * y + 2 * p2 * x
        xy = 2 * (x * y * slope + p1 * x + p2 * y)
        determinant = xx * yy - xy * xy
        step_x, step_y = (xy * error_y - yy * error_x) / determinant, (xy * error_x - xx * error_y) / determinant
        # Where the model is nearly flat, a whole step would cross the fold or the axis.
        radius = square.sqrt()
        room = torch.where(x * step_x + y * step_y > 0, torch.minimum(radius, (fold - radius) / 2), radius / 3)
        share = (room / torch.hypot(step_x, step_y).clamp(min=1e-12)).clamp(max=1)
        x, y = x + share * step_x, y + share * step_y
    solved = (error_x.abs() + error_y.abs() < TOLERANCE) & (determinant > 0) & (xx > 0) & (radius < fold)
    return torch.stack([torch.ones_like(x), -x, -y], -1), solved


def undo_fisheye(right: Tensor, down: Tensor, coefficients: Sequence[float], reach: float) -> tuple[Tensor, Tensor]:
    radius = torch.hypot(right, down).clamp(min=1e-12)
    angle, low, high = radius.clamp(max=reach / 2), torch.zeros_like(radius), torch.full_like(radius, reach)
    for _ in range(ITERATIONS):
        gain, slope = _series(coefficients, angle * angle)
        error, rate = angle * gain - radius, gain + 2 * angle * angle * slope
        low, high = torch.where(error < 0, angle, low), torch.where(error > 0, angle, high)
        # A step that leaves the bracket, or leaps to its far end, gives way to bisection.
        step = error / rate
        angle = torch.where(step.abs() <= 0.75 * (high - low) + TOLERANCE, angle - step, (low + high) / 2)
        angle = angle.clamp(min=0, max=reach)
    outward = angle.sin() / radius
    return torch.stack([angle.cos(), -right * outward, -down * outward], -1), error.abs() < TOLERANCE
