"""A report as an SVG bar chart of tokens per second."""

from html import escape
from typing import Any

from .figures import baselines, is_llama_cpp, speed

OUR_COLOUR = "#2563eb"
RIVAL_COLOUR = "#9aa3ad"
# These sizes are in pixels.
LONGEST_BAR = 400
ROW_HEIGHT = 30
LETTER_WIDTH = 8


def chart(report: dict[str, Any]) -> str:
    entries = report["contenders"]
    speeds = {entry["spec"]: speed(entry["runs"]) for entry in entries}
    baseline = max(map(speed, baselines(entries)))
    left = 30 + LETTER_WIDTH * max(map(len, speeds))
    machine = report["machine"]
    title = f"Tokens per second, prefill included ({machine['device']}, {machine['threads']} threads)"
    elements = [f'<text x="16" y="26" font-weight="bold">{escape(title)}</text>']
    for row, entry in enumerate(entries):
        spec = entry["spec"]
        rate = speeds[spec]
        is_rival = is_llama_cpp(entry) or spec.startswith("transformers")
        top = 42 + ROW_HEIGHT * row
        length = LONGEST_BAR * rate / max(speeds.values())
        colour = RIVAL_COLOUR if is_rival else OUR_COLOUR
        decimals = 1 if rate < 100 else 0
        label = f"{rate:.{decimals}f} ({rate / baseline:.1f}x)"
        elements += [
            f'<text x="{left - 10}" y="{top + 16}" text-anchor="end">{escape(spec.replace(",", ", "))}</text>',
            f'<rect x="{left}" y="{top}" width="{length:.0f}" height="22" rx="3" fill="{colour}"/>',
            f'<text x="{left + length + 8:.0f}" y="{top + 16}">{label}</text>',
        ]
    return svg(left + LONGEST_BAR + 100, 52 + ROW_HEIGHT * len(speeds), "sans-serif", elements)


def svg(width: int, height: int, font: str, elements: list[str]) -> str:
    """Return a picture of these elements, on white."""
    size = f'width="{width}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{font}" font-size="14">'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, background, *elements, "</svg>\n"])
