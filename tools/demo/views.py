"""The page's HTML. All text from a visitor or the model is escaped."""

from html import escape
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from .comparison import EXACT_METHODS, MAX_NEW_TOKENS, Comparison, Side
else:
    from comparison import EXACT_METHODS, MAX_NEW_TOKENS, Comparison, Side

_EDGE_COLOURS = {"note": "#6b7280", "busy": "#6b7280", "good": "#16a34a", "warning": "#d97706", "error": "#dc2626"}
_HUE_STEP = 47  # degrees between two passes' colours, so that neighbours differ and colours seldom repeat
_MAX_TOKENS_PER_CHARACTER = 4


def notice(text: str, kind: str = "note") -> str:
    """Return a paragraph with a coloured edge. `kind` is note, busy, good, warning or error."""
    role = "alert" if kind == "error" else "status"
    style = f"border-left:4px solid {_EDGE_COLOURS[kind]};padding:.4em .8em;margin:.4em 0;overflow-wrap:anywhere"
    return f'<p role="{role}" class="{kind}" style="{style}">{escape(text)}</p>'


def in_visitors_terms(message: str) -> str:
    """The library's messages name the arguments of generate(), and the page has labels for those."""
    return message.replace("json_schema", "The schema").replace("max_new_tokens", "New tokens")


def pane(side: Side, max_new_tokens: int, tokenizer: Any) -> str:
    """Return one method's title, its progress or speed, any warning, and its text."""
    title = "Autoregressive" if side.method == "autoregressive" else f"Diffusion: {side.method}"
    warning = _warning(side.output, max_new_tokens)
    return f"<h3>{escape(title)}</h3><p>{_summary(side)}</p>{warning}{_canvas(side, tokenizer)}"


def verdict(comparison: Comparison) -> str:
    """Return the notices for a finished comparison: how the answers compare, and any warnings about the schema."""
    notices = [_difference(comparison) if len(comparison.sides) > 1 else notice("Done.", "good")]
    notices += [notice(in_visitors_terms(warning), "warning") for warning in comparison.schema_warnings]
    return "".join(notices)


def _difference(comparison: Comparison) -> str:
    diffusion, autoregressive = comparison.sides
    speedup = diffusion.tokens_per_second / autoregressive.tokens_per_second
    speed = f"Diffusion ran at {speedup:.2f} times the speed of autoregressive decoding."
    for number, (token, expected) in enumerate(zip_longest(diffusion.tokens, autoregressive.tokens), start=1):
        if token != expected:
            is_exact = diffusion.method in EXACT_METHODS
            cause = "rounding can tip a near-tie" if is_exact else f"{diffusion.method} is approximate"
            return notice(f"The two texts differ from token {number} on: {cause}. {speed}", "warning")
    return notice(f"The two texts match, token for token. {speed}", "good")


def _summary(side: Side) -> str:
    if side.output is not None:
        return f"{side.tokens_per_second:.0f} tokens/s, {side.output.tokens_per_forward:.2f} tokens per pass"
    if side.frame.number:
        return f"pass {side.frame.number}"
    return "waits for its turn" if side.share_read is None else f"has read {side.share_read:.0%} of the prompt"


def _warning(output: Any, max_new_tokens: int) -> str:
    """Return a notice of the worst thing that is wrong with a finished answer, if anything is."""
    if output is None:
        return ""
    if output.finish_reasons == ["invalid"]:
        return notice("This JSON does not satisfy the schema. Simplify the schema.", "warning")
    can_raise = max_new_tokens < MAX_NEW_TOKENS
    cure = "Raise New tokens, or ask for a shorter answer." if can_raise else "Ask for a shorter answer."
    if output.finish_reasons != ["stop"]:
        return notice(f"The answer was cut short. {cure}", "warning")
    if output.stats["steered"]:
        problem = "The token budget ended, so the JSON was closed early and its values may be filler."
        return notice(f"{problem} {cure}", "warning")
    return ""


def _canvas(side: Side, tokenizer: Any) -> str:
    canvas = side.frame.canvas
    spans = []
    pending_tokens = []
    for count, position in enumerate(canvas, start=1):
        pending_tokens.append(position.token)
        text = tokenizer.decode(pending_tokens, skip_special_tokens=True)
        ends_inside_a_character = text.endswith("\ufffd") and len(pending_tokens) < _MAX_TOKENS_PER_CHARACTER
        if ends_inside_a_character and count < len(canvas):
            continue
        spans.append(_span(text, position.committed))
        pending_tokens = []
    style = "white-space:pre-wrap;overflow-wrap:anywhere;font-family:monospace;min-height:4em"
    return f'<div style="{style}">{"".join(spans)}</div>'


def _span(text: str, pass_number: int | None) -> str:
    """Tokens that one pass committed share a colour, and guesses are grey."""
    if pass_number is None:
        return f'<span style="opacity:.7;font-style:italic" title="draft">{escape(text)}</span>'
    style = f"background:hsl({pass_number * _HUE_STEP % 360} 85% 85%);color:#111"
    return f'<span style="{style}" title="pass {pass_number}">{escape(text)}</span>'
