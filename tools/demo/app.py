"""The demo's page. It shows the canvas pass by pass, beside autoregressive decoding of the same prompt.

As a Space, this folder runs alone, and loads the repository that the variable DIFFUSION_LFM_REPO names. That is why its
modules can be imported with or without their package.
"""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import gradio as gr
from transformers import AutoModel

if TYPE_CHECKING or __package__:
    from .comparison import EXACT_METHODS, Comparison
    from .station import Seat, Station
else:
    from comparison import EXACT_METHODS, Comparison
    from station import Seat, Station

INTRODUCTION = """# Diffusion LFM
One model answers your prompt twice. **Diffusion** drafts a block of tokens at once, and can commit several in one pass
of the model. **Autoregressive** decoding, the usual way, commits one in each pass. Tokens that one pass committed share
a colour, and grey ones are drafts.
"""
METHOD_HINT = "An exact method checks its drafts, and gives the autoregressive text. An approximate one may differ."
PROMPT = "Write a Python function that checks whether a number is prime."
JSON_PROMPT = "Give JSON for this person: Ada Lovelace, aged 36, lives in London."
SCHEMA = """{
  "type": "object",
  "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
  "required": ["name", "age", "city"],
  "additionalProperties": false
}"""
SHORTCUT_SCRIPT = """() => document.addEventListener("keydown", event => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
        event.preventDefault();
        event.stopPropagation();
        [...document.querySelectorAll("button.generate")].find(button => button.offsetParent)?.click();
    }
}, true)"""


def build(model: Any, tokenizer: Any, compiled: bool | None = None) -> Any:
    """Return the Gradio application, ready to launch."""
    model.self_test(tokenizer, compile=compiled)  # now, so that it is not on the first answer's clock
    os.environ.setdefault("GRADIO_RUN_HISTORY", "False")  # it would list our panes as raw markup
    station = Station(model, tokenizer, compiled)
    with gr.Blocks(title="Diffusion LFM", analytics_enabled=False) as app:
        gr.Markdown(INTRODUCTION)
        _add_tab(station, "Text", PROMPT)
        _add_tab(station, "JSON schema", JSON_PROMPT, SCHEMA)
        app.load(None, js=SHORTCUT_SCRIPT)
    return app


def _add_tab(station: Station, name: str, example: str, example_schema: str | None = None) -> None:
    with gr.Tab(name):
        fields = _add_fields(example, example_schema, station.model.reads_images)
        with gr.Row():
            generate_button = gr.Button("Generate", variant="primary", elem_classes="generate", scale=3, min_width=120)
            stop_button = gr.Button("Stop", min_width=80)
        outputs = _add_outputs()

    async def compare(
        request: gr.Request, prompt: str, method: str, length: int, *optional_values: Any
    ) -> AsyncIterator[Any]:
        values: dict[str, Any] = dict(zip(fields, (prompt, method, length, *optional_values), strict=True))
        comparison = Comparison(prompt, method, int(length), values.get("schema"), values.get("image"))
        async with aclosing(station.watch(Seat(request.session_hash, name), comparison)) as pages:
            async for page in pages:
                yield page

    async def stop(request: gr.Request) -> None:
        station.stop(Seat(request.session_hash, name))

    # The station keeps the line, and not Gradio, so that a waiting visitor is told, and can stop or ask something else.
    generate_button.click(
        compare, list(fields.values()), outputs, trigger_mode="multiple", concurrency_limit=None, show_progress="hidden"
    )
    stop_button.click(stop, queue=False, api_visibility="private")


def _add_fields(example: str, example_schema: str | None, reads_images: bool) -> dict[str, Any]:
    """Add what a visitor fills in, and return the components by name."""
    methods = [(_method_label(method), method) for method in ("speculative", "threshold", "steps")]
    fields = {"prompt": gr.Textbox(example, label="Prompt", info="Ctrl+Enter generates.", lines=2)}
    with gr.Row():
        fields["method"] = gr.Radio(methods, value="speculative", label="Method", info=METHOD_HINT, min_width=280)
        fields["length"] = gr.Slider(16, 512, value=128, step=16, label="New tokens", min_width=280)
    if example_schema:
        fields["schema"] = gr.Textbox(example_schema, label="Schema", lines=6)
    if reads_images:
        # With no image_mode, Gradio passes the file on as it came.
        sources = ["upload", "clipboard"]
        fields["image"] = gr.Image(label="Image", type="filepath", image_mode=None, sources=sources, height=240)
    return fields


def _method_label(method: str) -> str:
    return f"{method} (exact)" if method in EXACT_METHODS else f"{method} (approximate)"


def _add_outputs() -> list[Any]:
    """Add the status line, and a pane for each of the two answers."""
    outputs = [gr.HTML()]
    with gr.Row():
        for _ in range(2):
            with gr.Column(min_width=320):  # this width stacks the panes on a phone
                outputs.append(gr.HTML())
    return outputs


if __name__ == "__main__":
    repository = os.environ.get("DIFFUSION_LFM_REPO")
    if not repository:
        raise SystemExit("Set the variable DIFFUSION_LFM_REPO to the model's Hub id or folder.")
    space_model = AutoModel.from_pretrained(repository, trust_remote_code=True)
    # It listens on loopback, unless GRADIO_SERVER_NAME is set, as it is in a Space.
    build(space_model, space_model.default_tokenizer()).launch()
