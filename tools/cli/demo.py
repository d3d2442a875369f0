"""`diffusion-lfm demo` serves the Gradio page in `tools/demo`."""

from argparse import Namespace

from ...engine.extras import require
from .loading import announce, read_model


def run(args: Namespace) -> None:
    require("gradio", "demo")
    from ..demo.app import build

    model = read_model(args)
    app = build(model, model.default_tokenizer(), compiled=args.compile)
    announce(model, args)
    app.launch(server_name=args.host, server_port=args.port)
