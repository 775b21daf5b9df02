"""Charts, as SVG."""

from collections.abc import Iterable
from html import escape

from sublet.console import escape_controls
from sublet.contracts.placement import Replay
from sublet.units import format_duration
from sublet_cli.render.report import gpu_hours, replay_settings
from sublet_scheduler.placement.simulator import UsageSeries

GREY, BLUE, ORANGE = "#b8bec7", "#2a6fc9", "#e07b00"


def text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(escape_controls(words))}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def picture(width: int, height: int, title: str, parts: Iterable[str]) -> str:
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">'
    heading = text(16, 26, title, style='font-size="16" font-weight="bold"')
    return "\n".join([head, box(0, 0, width, height, "white"), heading, *parts, "</svg>\n"])


def replay(name: str, result: Replay, course: UsageSeries) -> str:
    left, top, width, height = 64, 72, 860, 300
    layers = (
        ("held by owners", course.owner, GREY),
        (f"completed: {gpu_hours(result.completed_gpu_hours)}", course.completed, BLUE),
        (f"wasted: {gpu_hours(result.wasted_gpu_hours)}", course.wasted, ORANGE),
    )
    parts = [box(left, top, width, height, "#f3f4f6")]
    floor = [0.0] * len(course.owner)

    def points(levels: list[float]) -> list[str]:
        step = width / (len(levels) - 1)
        return [
            f"{left + at * step:.1f},{top + height * (1 - it / result.gpus):.1f}"
            for at, it in enumerate(levels)
        ]

    for legend_x, (label, seconds, colour) in zip((0, 150, 410), layers, strict=True):
        ceiling = [below + it / course.step for below, it in zip(floor, seconds, strict=True)]
        parts.append(f'<polygon points="{" ".join(points(ceiling) + points(floor)[::-1])}" fill="{colour}"/>')
        parts += [box(left + legend_x, 44, 12, 12, colour), text(left + legend_x + 18, 55, label)]
        floor = ceiling
    parts += [box(left + 640, 44, 12, 12, "#f3f4f6"), text(left + 658, 55, "unused")]
    for quarter in range(5):
        gpus = f"{result.gpus * quarter / 4:,.7g}"
        parts.append(text(left - 8, top + height * (1 - quarter / 4) + 4, gpus, "end"))
        when = format_duration(result.hours * 3600 * quarter / 4) if quarter else "0"
        parts.append(text(left + width * quarter / 4, top + height + 18, when, "middle"))
    parts.append(text(left + width / 2, top + height + 40, "GPUs, against time since the warm-up", "middle"))
    return picture(960, 430, f"{name}: {result.policy} {replay_settings(result)}", parts)
