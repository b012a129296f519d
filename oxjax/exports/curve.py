"""The loss curve of a model card, as SVG."""

from oxjax.exports.history import Curve
from oxjax.watching.chart import ticks

FILE = "loss.svg"
WIDTH, HEIGHT = 720, 360
LEFT, RIGHT, TOP, BOTTOM = 60, 690, 36, 312  # The edges of the plot.
COLOURS = {"training": "#1f6feb", "validation": "#d1600a"}


def draw(training: Curve, validation: Curve) -> str:
    steps, losses = zip(*training, *validation, strict=True)
    across, up = ticks(0, max(*steps, 6)), ticks(min(losses), max(losses))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / across[-1], 1)

    def y(loss: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (loss - up[0]) / (up[-1] - up[0]), 1)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']  # Or a dark page would hide the text.
    for loss in up:
        parts.append(f'<path d="M{LEFT} {y(loss)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 8, y(loss) + 4, f"{loss:g}", "end"))
    parts += [_text(x(step), BOTTOM + 20, f"{step:,.0f}") for step in across]
    parts += [_text((LEFT + RIGHT) / 2, HEIGHT - 8, "step"), _text(LEFT - 8, TOP - 16, "loss", "end")]
    for i, ((name, colour), curve) in enumerate(zip(COLOURS.items(), (training, validation), strict=True)):
        if not curve:
            continue
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in curve)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if len(curve) <= 30:
            parts += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="{colour}"/>' for step, loss in curve]
        parts.append(_text(RIGHT - 80 + 80 * i, TOP - 16, name, "end", colour))
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
