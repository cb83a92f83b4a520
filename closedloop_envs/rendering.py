"""Frames for `rgb_array` rendering: a gauge per output, under the task's own picture if it has one."""

from collections.abc import Callable

import numpy as np

WIDTH, HEIGHT = 480, 360
INK, FAINT, OUTPUT, SETPOINT = "#22262b", "#d5d9de", "#2a6fbb", "#e07b1a"

Point = tuple[float, float]

# Pillow does not smooth edges, so frames are drawn larger and then reduced.
_OVERSAMPLING = 2


class Canvas:
    """A picture to draw shapes in, 4 units wide and 3 high, with the origin at its center and y upwards.

    The band below y = -0.8 is kept for the gauges.
    """

    def __init__(self) -> None:
        from PIL import Image, ImageDraw, ImageFont  # Most runs never render.

        self._image = Image.new("RGB", (WIDTH * _OVERSAMPLING, HEIGHT * _OVERSAMPLING), "white")
        self._pen = ImageDraw.Draw(self._image)
        self._font = ImageFont.load_default(12 * _OVERSAMPLING)
        self._unit = self._image.width / 4

    def line(self, *points: Point, color: str = INK, width: float = 0.02) -> None:
        self._pen.line([self._pixel(p) for p in points], color, round(width * self._unit), joint="curve")

    def box(self, corner: Point, opposite: Point, color: str = OUTPUT) -> None:
        xs, ys = zip(self._pixel(corner), self._pixel(opposite), strict=True)
        self._pen.rectangle((min(xs), min(ys), max(xs), max(ys)), color)

    def disc(self, center: Point, radius: float, color: str = OUTPUT) -> None:
        (x, y), r = self._pixel(center), radius * self._unit
        self._pen.ellipse((x - r, y - r, x + r, y + r), color)

    def text(self, left: Point, words: str, color: str = INK) -> None:
        self._pen.text(self._pixel(left), words, color, self._font, anchor="lm")

    def pixels(self) -> np.ndarray:
        """Return the picture as a (HEIGHT, WIDTH, 3) array of uint8."""
        return np.array(self._image.reduce(_OVERSAMPLING))

    def _pixel(self, point: Point) -> Point:
        x, y = np.clip(point, -50, 50)  # Far outside the frame already, and Pillow counts pixels in C ints.
        return (x + 2) * self._unit, (1.5 - y) * self._unit


Drawing = Callable[[Canvas, np.ndarray, np.ndarray], None]
"""(canvas, y, setpoint) -> None."""


def frame(
    drawing: Drawing | None, output_range: np.ndarray, y: np.ndarray, setpoint: np.ndarray, caption: str
) -> np.ndarray:
    """Draw one (HEIGHT, WIDTH, 3) uint8 frame of the (ny,) outputs and setpoints. `output_range` is (2, ny)."""
    canvas = Canvas()
    if drawing is not None:
        drawing(canvas, y, setpoint)
    top, bottom = (1.2, -1.2) if drawing is None else (-0.85, -1.45)
    pitch = min((top - bottom) / len(y), 0.5)
    half = min(0.3 * pitch, 0.08)
    # A value out of range shows just beyond the end of its gauge.
    places = -1.0 + 2.6 * np.clip(([y, setpoint] - output_range[0]) / np.ptp(output_range, axis=0), -0.04, 1.04)
    for i, (value, goal) in enumerate(places.T):
        row = (top + bottom) / 2 + pitch * ((len(y) - 1) / 2 - i)
        canvas.box((-1.0, row - half / 3), (1.6, row + half / 3), FAINT)
        canvas.line((goal, row - 1.4 * half), (goal, row + 1.4 * half), color=SETPOINT, width=0.03)
        canvas.disc((value, row), max(half, 0.015))
        if pitch >= 0.11:
            canvas.text((-1.9, row), f"y{i + 1} = {y[i]:.4g}")
    canvas.text((-1.9, 1.38), caption)
    return canvas.pixels()
