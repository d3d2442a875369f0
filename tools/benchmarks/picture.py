"""The README's picture of a real answer: `python -m diffusion_lfm.tools.benchmarks.picture > docs/denoising.svg`."""

from collections.abc import Callable
from html import escape

from ...engine.prompts.conversation import prompt_ids
from ...modeling_diffusion_lfm import DiffusionLFMForCausalLM
from .. import SHIPPED
from ..chat import answer_batch, user
from ..demo.recorder import Frame, Recorder
from .chart import svg

PROMPT = "Write a Python function that checks whether a number is prime."
PASSES = 14
COLUMNS = 100
NEW = 'fill="#15803d" font-weight="bold"'
DRAFT = 'fill="#9aa3ad"'


def draw(frames: list[Frame], decode: Callable[[list[int]], str]) -> str:
    legend = f"<tspan {NEW}>settled in this pass</tspan>, <tspan {DRAFT}>drafted for the next</tspan>"
    parts = [f'<text x="12" y="24">{escape(PROMPT)}  [{legend}]</text>']
    for number, frame in enumerate(frames[:PASSES], 1):
        groups = (
            [position.token for position in frame.canvas if position.committed and position.committed < number],
            [position.token for position in frame.canvas if position.committed == number],
            [position.token for position in frame.canvas if not position.committed],
        )
        old, new, draft = (decode(tokens).replace("\n", "↵") for tokens in groups)
        old, new, draft = map(escape, (old[-(COLUMNS // 2) :], new, draft))
        parts.append(
            f'<text x="12" y="{32 + 21 * number}" xml:space="preserve">{number:2}  {old}'
            f"<tspan {NEW}>{new}</tspan><tspan {DRAFT}>{draft}</tspan></text>"
        )
    return svg(COLUMNS * 10, 46 + 21 * PASSES, "monospace", parts)


if __name__ == "__main__":
    model = DiffusionLFMForCausalLM.from_pretrained(SHIPPED)
    tokenizer = model.default_tokenizer()
    frames: list[Frame] = []
    answer_batch(model, [prompt_ids(tokenizer, user(PROMPT))], streamer=Recorder(frames.append))
    print(draw(frames, tokenizer.decode), end="")
