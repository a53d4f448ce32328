"""Draws docs/targets.svg from the files that `python -m benchmarks --save FILE` writes.

python -m benchmarks.chart cpu.json gpu.json > docs/targets.svg
"""

import json
import math
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.timing import Row

LEFT, TOP, LINE, OCTAVE = 470, 46, 19, 52
LOW, HIGH = -2.0, 4.6
"""Octaves."""


def main():
    rows = [Row(*each) for path in sys.argv[1:] for each in json.loads(Path(path).read_text())]
    rows = sorted((row for row in rows if row.number and (row.at_most or row.at_least)), key=lambda row: row.number)
    bottom = TOP + LINE * len(rows)
    width, height = round(place(2**HIGH)) + 20, bottom + 30
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" style="font:12px sans-serif">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(10, 22, "Speed as a multiple of the peer's. A black mark is the target, and an orange bar misses it."),
    ]
    for speed in (0.5, 1, 2, 4, 8, 16):
        parts += [line(place(speed), TOP - 8, bottom, "#ccc", 1), text(place(speed), bottom + 16, speed, "middle")]
    for number, row in enumerate(rows):
        y, (speed, target) = (
            TOP + LINE * number,
            (1 / row.ratio, 1 / row.at_most) if row.at_most else (row.ratio, row.at_least),
        )
        left, right = sorted([place(1), place(speed)])
        colour = "#2f6fb3" if row.holds else "#e08a1e"
        parts += [
            text(24, y + 10, row.number, "end"),
            text(32, y + 10, f"{row.work}: {row.peer}"),
            f'<rect x="{left:.0f}" y="{y}" width="{max(right - left, 2):.0f}" height="12" fill="{colour}"/>',
            line(place(target), y - 2, y + 14, "black", 2),
            text(max(right, place(target)) + 6, y + 10, f"{speed:.2f}" if speed < 10 else f"{speed:.0f}"),
        ]
    print("\n".join([*parts, "</svg>"]))


def place(speed):
    return LEFT + OCTAVE * (math.log2(speed) - LOW)


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(str(words))}</text>'


def line(x, top, bottom, colour, width):
    return f'<path d="M{x:.0f} {top}V{bottom}" stroke="{colour}" stroke-width="{width}"/>'


main()
