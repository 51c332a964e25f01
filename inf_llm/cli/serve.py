"""inf-llm serve."""

from __future__ import annotations

import argparse
import os
import socket

from ..system.extras import require
from .options import add_model_arguments, add_piece_arguments, at_least, piece_store, run_config
from .terminal import note

# By model.memory: tokens, and MB of a body.
_DEFAULT_LIMITS = {"auto": (2**24, 128), "full": (2**17, 32), "index": (2**21, 32), "skim": (2**24, 128)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=at_least(0), default=8000, metavar="N", help="0 picks a free one (default: %(default)s)")
    keys = "may be repeated, and each has a cache of its own (default: $INF_LLM_API_KEY)"
    add("--api-key", action="append", default=[], metavar="KEY", help=keys)
    add("--allow-origin", action="append", default=[], metavar="URL", help="let web pages from here call the server")
    for flag, minimum, default, meaning in (
        ("--batch-size", 1, 8, "sequences that run together"),
        ("--max-queue", 1, 256, "sequences that may wait"),
        ("--prefix-cache-mb", 0, 4096, "memory for repeated prefixes and pieces; 0 turns that off"),
        ("--stored-responses-mb", 0, 64, "memory for each key's responses, which previous_response_id can name"),
        ("--drain-seconds", 0, 20, "for requests in flight to end, after SIGTERM or Ctrl-C"),
    ):
        add(flag, type=at_least(minimum), default=default, metavar="N", help=f"{meaning} (default: {default})")
    add(
        "--max-tokens",
        type=at_least(1),
        metavar="N",
        help="prompt and reply of one sequence (default: by model.memory)",
    )
    add("--max-body-mb", type=at_least(1), metavar="N", help="size of a request (default: by model.memory)")
    add_piece_arguments(parser, in_memory="--prefix-cache-mb")
    add_model_arguments(parser, answering=True)


def run(args: argparse.Namespace) -> None:
    config = run_config(args, answering=True)
    keys = args.api_key or list(filter(None, [os.environ.get("INF_LLM_API_KEY")]))
    if not all(keys):
        raise ValueError("--api-key must not be empty")
    if args.pieces_mb is not None and not args.pieces:
        raise ValueError("--pieces-mb needs --pieces; in memory, --prefix-cache-mb limits pieces and prefixes together")
    if config.truncation:
        note("inf-llm: truncation has no effect: the server refuses a prompt that is too long")
    for package in ("uvicorn", "fastapi", "prometheus_client", "sse_starlette"):
        require(package, "serve")
    try:  # Before the model loads, so that a port in use is reported at once.
        listener = socket.socket(socket.AF_INET6 if ":" in args.host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind((args.host, args.port))
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {args.host}, port {args.port}: {error}") from error

    from ..apps.loading.models import load_model, load_tokenizer, resolve_settings
    from ..apps.loading.report import in_brief
    from ..apps.server.app import create_app
    from ..apps.server.engine import Engine, Limits
    from ..apps.server.metrics import request_log
    from ..apps.server.serving import serve
    from ..hf.patching.runner import Runner

    max_tokens, max_body_mb = _DEFAULT_LIMITS[resolve_settings(config).memory]
    max_tokens = args.max_tokens or max_tokens
    limits = Limits(
        batch_size=args.batch_size,
        max_queue=args.max_queue,
        max_tokens=min(max_tokens, config.max_len or max_tokens),
        max_body_bytes=(args.max_body_mb or max_body_mb) * 2**20,
        prefix_cache_bytes=args.prefix_cache_mb * 2**20,
        stored_response_bytes=args.stored_responses_mb * 2**20,
    )
    tokenizer = load_tokenizer(config)
    pieces = piece_store(args)
    engine = Engine(Runner(load_model(config, tokenizer, pieces)), tokenizer, limits, config.chunk_size, pieces)
    try:
        app = create_app(engine, tokenizer, config.path, keys, args.allow_origin, config.chat_template_kwargs)
        listener.listen()
        host, port = listener.getsockname()[:2]
        if not keys and not host.startswith(("127.", "::1")):
            note("inf-llm: anyone who can reach this address can use the model; consider --api-key")
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        facts = ", ".join(f"{name} {value}" for name, value in in_brief(engine.runner, config).items())
        note(f"serving {config.path} ({facts}) at {address}")
        request_log.setLevel("INFO")
        serve(app, engine, listener, args.drain_seconds)
    finally:
        engine.stop()
