"""`serve`: a model behind OpenAI's HTTP interface."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any

from oxjax.cli.arguments import add_device, add_model, given, model_path
from oxjax.cli.generate import decoding_model
from oxjax.config.fields import build
from oxjax.files import is_run
from oxjax.inference.server_settings import DEFAULT_CONTEXT, Settings


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve a model over HTTP, with OpenAI's interface")
    add_model(parser)
    add_device(parser)
    parser.add_argument("--host", help=f"the address to listen on (default: {Settings.host}, this machine only)")
    parser.add_argument("--api-key", metavar="KEY", help="require it; OXJAX_API_KEY keeps it out of the process list")
    for flag, text in {
        "--port": f"0 takes any that is free (default: {Settings.port})",
        "--slots": f"texts that are written at once (default: {Settings.slots})",
        "--context": f"the most tokens of prompt and answer (default: {DEFAULT_CONTEXT}, or the model's if fewer)",
        "--queue": f"texts that may wait for a slot (default: {Settings.queue})",
        "--max-body": f"the most bytes of a request (default: {Settings.max_body})",
    }.items():
        parser.add_argument(flag, type=int, metavar="N", help=text)
    parser.set_defaults(run=serve)


def serve(args: argparse.Namespace) -> None:
    settings = build(Settings, given(args, "host", "port", "slots", "context", "queue", "max_body"))
    key = os.environ.get("OXJAX_API_KEY") if args.api_key is None else args.api_key
    settings = dataclasses.replace(settings, api_key=key)  # `build` would read "none" as no key.
    with settings.listen() as listener:
        model = decoding_model(args)
        from oxjax.inference.server import Server

        Server(model, served_name(model_path(args)), settings).run([listener])


def served_name(model: str) -> str:
    """Clients see it, so it tells nothing of where the model lies."""
    path = Path(model).expanduser()
    if not path.exists():  # A Hub id.
        return model
    path = path.resolve()
    return path.parent.name if path.name == "export" and is_run(path.parent) else path.name
