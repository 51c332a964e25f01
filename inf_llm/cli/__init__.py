"""The inf-llm command. A subcommand's module has `add_arguments` and `run`, and imports torch only inside `run`."""

from __future__ import annotations

import argparse
import importlib
import logging
import re
import sys
from collections.abc import Sequence

from .. import __version__
from .terminal import note

COMMANDS = {
    "generate": "continue the prompts of a JSON Lines file, in batches",
    "eval": "run benchmarks or probes, and grade them",
    "study": "run the arms and tasks that a YAML file names",
    "grade": "grade a folder of predictions, without a model",
    "report": "set graded runs side by side, in tables and figures",
    "explain": "show what the model sees of a long prompt, or open a record of a run",
    "ask": "answer questions from long files, with sources",
    "chat": "chat in the terminal",
    "cache": "list or clear the indexes that ask and chat have kept, or a folder of pieces",
    "serve": "serve OpenAI's and Anthropic's APIs",
    "doctor": "say what a model gets on this machine, and how fast it is",
}
_MODULES = {"eval": "evaluate"}
_OVERRIDE = re.compile(r"[A-Za-z_]\w*(\.\w+)+=.*|[A-Za-z_]\w*=\S*", re.ASCII)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 0 for success, 1 if some records failed, 2 for bad input, 130 after Ctrl-C."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="inf-llm",
        description="Let a HuggingFace model read far past its trained window.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"inf_llm {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see inf-llm COMMAND --help")
    command = parser.parse_args(argv[:1] or ["--help"]).command

    module = importlib.import_module(f".{_MODULES.get(command, command)}", __name__)
    parser = argparse.ArgumentParser(prog=f"inf-llm {command}", description=COMMANDS[command], allow_abbrev=False)
    module.add_arguments(parser)
    args = _parse(parser, argv[1:])
    _hush_torchao()
    handler = _Notes()
    logging.getLogger("inf_llm").addHandler(handler)
    try:
        return int(module.run(args) or 0)
    except BrokenPipeError:
        return 141
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        note(f"inf-llm: error: {str(error) or 'out of memory'}")
        return 2
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is not imported here.
            raise
        note(f"inf-llm: error: the GPU is out of memory; lower model.budget or the batch size ({error!s:.200})")
        return 2
    except KeyboardInterrupt:
        note("interrupted")
        return 130
    finally:
        logging.getLogger("inf_llm").removeHandler(handler)


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Overrides such as model.topk=8 may stand anywhere before a `--`, except as the value of a flag."""
    if parser.get_default("overrides") is None:
        return parser.parse_args(argv)
    takes_value = {flag for action in parser._actions if action.nargs != 0 for flag in action.option_strings}
    end = argv.index("--") if "--" in argv else len(argv)
    found = [i for i in range(end) if _OVERRIDE.fullmatch(argv[i]) and (i == 0 or argv[i - 1] not in takes_value)]
    args = parser.parse_intermixed_args([word for i, word in enumerate(argv) if i not in found])
    args.overrides = [argv[i] for i in found]
    return args


def _hush_torchao() -> None:
    """transformers imports it wherever it is installed, and it then warns of GPU kernels that we do not use."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"inf-llm: {record.getMessage()}")
