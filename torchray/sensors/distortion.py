"""From a distorted image back to rays, for OpenCV's two models. Points are (right, down) at unit focal length."""

import math

import torch
from torch import Tensor

# Newton's method from the distorted point; real lenses need about five.
ITERATIONS = 12
# Of the focal length: a hundredth of a pixel in a thousand.
TOLERANCE = 1e-5


def _series(coefficients: tuple[float, ...], square: Tensor) -> tuple[Tensor, Tensor]:
    """1 + k1 s + k2 s**2 + ..., and its derivative."""
    value, slope = torch.zeros_like(square), torch.zeros_like(square)
    for coefficient in (*coefficients[::-1], 1.0):
        value, slope = value * square + coefficient, slope * square + value
    return value, slope


def undo_radial_tangential(right: Tensor, down: Tensor, coefficients: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """Directions [..., 3] in the sensor frame, and where the model could be inverted."""
    k1, k2, p1, p2, k3, *denominator = (*coefficients, 0.0) if len(coefficients) == 4 else coefficients
    x, y = right, down
    for _ in range(ITERATIONS):
        square = x * x + y * y
        (top, top_slope), (bottom, bottom_slope) = _series((k1, k2, k3), square), _series(tuple(denominator), square)
        gain = top / bottom
        slope = (top_slope - gain * bottom_slope) / bottom
        error_x = x * gain + 2 * p1 * x * y + p2 * (square + 2 * x * x) - right
        error_y = y * gain + 2 * p2 * x * y + p1 * (square + 2 * y * y) - down
        xx, yy = gain + 2 * x * x * slope + 2 * p1 * y + 6 * p2 * x, gain + 2 * y * y * slope + 6 * p1 * y + 2 * p2 * x
        xy = 2 * (x * y * slope + p1 * x + p2 * y)
        determinant = xx * yy - xy * xy
        x, y = x - (yy * error_x - xy * error_y) / determinant, y - (xx * error_y - xy * error_x) / determinant
    solved = (error_x.abs() + error_y.abs() < TOLERANCE) & (determinant > 0) & (gain > 0)
    return torch.stack([torch.ones_like(x), -x, -y], -1), solved


def undo_fisheye(right: Tensor, down: Tensor, coefficients: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    radius = (right * right + down * down).sqrt().clamp(min=1e-12)
    angle = radius
    for _ in range(ITERATIONS):
        gain, slope = _series(coefficients, angle * angle)
        error, rate = angle * gain - radius, gain + 2 * angle * angle * slope
        angle = angle - error / rate
    solved = (error.abs() < TOLERANCE) & (rate > 0) & (angle >= 0) & (angle <= math.pi)
    outward = angle.sin() / radius
    return torch.stack([angle.cos(), -right * outward, -down * outward], -1), solved
