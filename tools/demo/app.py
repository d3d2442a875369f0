"""The demo's page. It shows the canvas pass by pass, beside autoregressive decoding of the same prompt.

As a Space, this folder runs alone, and loads the repository that the variable DIFFUSION_LFM_REPO names. That is why its
modules can be imported with or without their package.
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import gradio as gr
from transformers import AutoModel

if TYPE_CHECKING or __package__:
    from .comparison import EXACT_METHODS, MAX_NEW_TOKENS, Comparison
    from .station import Seat, Station
    from .views import notice
else:
    from comparison import EXACT_METHODS, MAX_NEW_TOKENS, Comparison
    from station import Seat, Station
    from views import notice

INTRODUCTION = """# Diffusion LFM
One model answers your prompt twice. **Diffusion** drafts a block of tokens at once, and can commit several in one pass
of the model. **Autoregressive** decoding, the usual way, commits one in each pass. The two run in turn, so that neither
slows the other. Tokens that one pass committed share a colour, and grey ones are drafts.
"""
BLOCK_DIFFUSION_INTRODUCTION = """# Diffusion LFM
This model refines a whole block of tokens over several passes, and then commits it. Grey tokens are its guesses so far.
It has no autoregressive mode to compare with.
"""
METHOD_HINTS = {
    "speculative": "has the model verify each draft, and so gives the autoregressive text",
    "threshold": "commits the drafted tokens that seem sure enough, unverified",
    "steps": "fills each block in a fixed number of passes, unverified",
}
DEFAULT_NEW_TOKENS = 256
PROMPT = "Write a Python function that checks whether a number is prime. Give only the code."
JSON_PROMPT = "Give JSON for this person: Ada Lovelace, aged 36, lives in London."
SCHEMA = """{
  "type": "object",
  "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
  "required": ["name", "age", "city"],
  "additionalProperties": false
}"""
# Gradio's own hints, buttons and tabs have too little contrast. A lost server's notice takes the place of the answer.
STYLE = """<style>
.gradio-container * {
    --block-info-text-color: var(--body-text-color);
    --body-text-color-subdued: var(--body-text-color);
    --button-primary-background-fill: #c2410c;
}
.gradio-container button[role=tab] { color: var(--body-text-color) }
.run:not([data-lost]) .lost-notice, .run[data-lost] .answer { display: none !important }
</style>"""
# Ctrl+Enter presses Generate. If the answer would then appear below the screen, the buttons move to its top.
# Gradio tells a page nothing when the server dies, so the page asks for a small file while it waits for an answer.
PAGE_SCRIPT = """() => {
    document.addEventListener("keydown", event => {
        if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
            event.preventDefault();
            event.stopPropagation();
            [...document.querySelectorAll("button.generate")].find(button => button.offsetParent)?.click();
        }
    }, true);
    const checkServer = async run => {
        const isThere = await fetch("theme.css", {cache: "no-store"}).then(reply => reply.ok, () => false);
        if (!isThere) run.dataset.lost = "";
    };
    setInterval(() => {
        document.querySelectorAll(".run:not([data-lost]) .busy").forEach(status => checkServer(status.closest(".run")));
    }, 2000);
    document.addEventListener("click", event => {
        const run = event.target.closest("button.generate")?.closest(".run");
        if (!run) return;
        delete run.dataset.lost;
        checkServer(run);
        if (run.getBoundingClientRect().top > innerHeight - 300) {
            run.style.minHeight = "100vh";
            run.scrollIntoView({block: "start"});
        }
    });
}"""
SERVER_LOST = notice("The server can't be reached. Press Generate to try again.", "error")
SERVER_FAILED = notice("The server failed, and gave no answer. Press Generate to try again.", "error")


def build(model: Any, tokenizer: Any, compiled: bool | None = None) -> Any:
    """Return the Gradio application, ready to launch."""
    model.self_test(tokenizer, compile=compiled)  # now, so that it is not on the first answer's clock
    os.environ.setdefault("GRADIO_RUN_HISTORY", "False")  # it would list our panes as raw markup
    station = Station(model, tokenizer, compiled)
    with gr.Blocks(title="Diffusion LFM", analytics_enabled=False) as app:
        if model.limits.has_own_sampler:
            gr.Markdown(BLOCK_DIFFUSION_INTRODUCTION)
            _add_tab(station, "Text", PROMPT)
        else:
            gr.Markdown(INTRODUCTION)
            _add_tab(station, "Text", PROMPT)
            _add_tab(station, "JSON schema", JSON_PROMPT, SCHEMA)
        gr.HTML(STYLE, padding=False)
        app.load(None, js=PAGE_SCRIPT)
    return app


def _add_tab(station: Station, name: str, example: str, example_schema: str | None = None) -> None:
    with gr.Tab(name):
        fields = _add_fields(example, example_schema, station.model)
        with gr.Column(elem_classes="run"):
            with gr.Row():
                generate_button = gr.Button(
                    "Generate", variant="primary", elem_classes="generate", scale=3, min_width=120
                )
                stop_button = gr.Button("Stop", min_width=80)
            gr.HTML(SERVER_LOST, elem_classes="lost-notice")
            with gr.Column(elem_classes="answer"):
                outputs = _add_outputs()

    async def compare(
        request: gr.Request, prompt: str, method: str, length: float | None, *optional_values: Any
    ) -> AsyncIterator[Any]:
        values: dict[str, Any] = dict(zip(fields, (prompt, method, length, *optional_values), strict=True))
        baseline = not station.model.limits.has_own_sampler
        comparison = Comparison(prompt, method, length, values.get("schema"), values.get("image"), baseline)
        async with aclosing(station.watch(Seat(request.session_hash, name), comparison)) as pages:
            async for page in pages:
                yield page

    async def stop(request: gr.Request) -> None:
        station.stop(Seat(request.session_hash, name))

    # The station keeps the line, and not Gradio, so that a waiting visitor is told, and can stop or ask something else.
    run = generate_button.click(
        compare, list(fields.values()), outputs, trigger_mode="multiple", concurrency_limit=None, show_progress="hidden"
    )
    run.failure(None, None, outputs, js=f"() => {json.dumps([SERVER_FAILED, '', ''])}")
    stop_button.click(stop, queue=False, api_visibility="private")


def _add_fields(example: str, example_schema: str | None, model: Any) -> dict[str, Any]:
    """Add what a visitor fills in, and return the components by name."""
    methods = _methods_of(model)
    choices = [(_method_label(method), method) for method in methods]
    method_hint = " ".join(f"**{method}** {METHOD_HINTS[method]}." for method in methods)
    fields = {"prompt": gr.Textbox(example, label="Prompt", info="Ctrl+Enter generates.", lines=2)}
    with gr.Row():
        fields["method"] = gr.Radio(choices, value=methods[0], label="Method", info=method_hint, scale=3, min_width=280)
        # Gradio raises where a value is missing or out of its bounds, so the comparison checks this one.
        fields["length"] = gr.Number(DEFAULT_NEW_TOKENS, label="New tokens", info=f"At most {MAX_NEW_TOKENS}.")
    if example_schema:
        fields["schema"] = gr.Textbox(example_schema, label="Schema", lines=6)
    if model.reads_images:
        # With no image_mode, Gradio passes the file on as it came.
        sources = ["upload", "clipboard"]
        fields["image"] = gr.Image(label="Image", type="filepath", image_mode=None, sources=sources, height=240)
    return fields


def _methods_of(model: Any) -> list[str]:
    if model.limits.has_own_sampler:
        return ["steps"]
    return ["speculative"] if model.limits.kind == "foreign" else list(METHOD_HINTS)  # the others need a denoiser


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
