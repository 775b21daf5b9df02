"""A violation's top programs as a PNG, which is the one kind of chart that every mail client shows."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from sublet.contracts.usage import ProgramUse
from sublet.units import format_size

WIDTH = 640
# Drawn at twice the size that it is shown at, for dense screens.
_SCALE = 2
_ROW, _NAMES, _PANEL, _BAR = 26, 170, 235, 155  # a row's height and three widths, in pixels
_INK, _RULE, _CPU, _MEMORY = "#1f2328", "#d0d7de", "#0969da", "#bf5b04"


def draw(programs: Sequence[ProgramUse]) -> bytes:
    image = Image.new("RGB", (WIDTH * _SCALE, (len(programs) + 2) * _ROW * _SCALE), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(13 * _SCALE)

    def write(x: float, row: float, text: str, anchor: str = "lm") -> None:
        pen.text((x * _SCALE, (row + 0.8) * _ROW * _SCALE), text, _INK, font, anchor)

    def box(x: float, width: float, top: float, bottom: float, colour: str) -> None:
        pen.rectangle([it * _SCALE for it in (x, top * _ROW, x + width, bottom * _ROW)], colour)

    for row, program in enumerate(programs, 1):
        name = program.name.encode("unicode_escape").decode()  # the font has only Latin letters
        shown = name[:40]
        while pen.textlength(shown, font) > (_NAMES - 30) * _SCALE:
            shown = shown[:-1]
        write(_NAMES - 10, row, name if shown == name else f"{shown}...", "rm")
    cores, sizes = [it.cpu_cores for it in programs], [it.memory_bytes for it in programs]
    panels = (
        ("CPU, in cores", _CPU, cores, [f"{it:.2f}" for it in cores]),
        ("Memory", _MEMORY, sizes, [format_size(round(it)) for it in sizes]),
    )
    for column, (title, colour, values, labels) in enumerate(panels):
        left = _NAMES + column * _PANEL
        write(left, 0, title)
        box(left - 1, 0.5, 1.3, len(programs) + 1.3, _RULE)
        for row, (value, label) in enumerate(zip(values, labels, strict=True), 1):
            width = _BAR * value / (max(values) or 1)
            if width >= 0.5:
                box(left, width, row + 0.48, row + 1.12, colour)
            write(left + width + 6, row, label)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
