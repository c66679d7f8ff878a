"""The command. Nothing heavy is imported until the flags are parsed, so that --help and typos answer at once."""

import argparse
import gc
import io
import os
import signal
import sys
from dataclasses import fields
from typing import Any, NamedTuple, NoReturn

from .. import __version__
from ..errors import Interrupted, SCLError, explaining_memory, suggestion
from ..options import GROUPS, flag
from . import flags


class Command(NamedTuple):
    purpose: str
    own: list[Any]
    operands: tuple[str, ...] = ()
    trains: bool = False


OPERANDS: dict[str, dict[str, Any]] = {
    "run": {"help": "a run folder, an export of one, or a Hub id"},
    "inputs": {"nargs": "*", "metavar": "FILE", "help": "a file, - for stdin (the default), or texts"},
    "repo": {"help": "NAME or OWNER/NAME on the Hub"},
}
USING = [flags.InputFlags, flags.LoadFlags]
COMMANDS = {
    "train": Command("fine-tune a model (the default command)", [], trains=True),
    "predict": Command("label texts", [flags.PredictFlags, flags.OutputFlags, *USING], ("run", "inputs")),
    "evaluate": Command("score a model on labelled rows", [flags.EvaluateFlags, *USING], ("run", "inputs")),
    "embed": Command("turn texts into vectors", [flags.OutputFlags, *USING], ("run", "inputs")),
    "audit": Command("find labels that are likely wrong", [flags.AuditFlags], trains=True),
    "compare": Command("test CE against CE+SCL, or any two configs, over seeds", [flags.CompareFlags], trains=True),
    "sweep": Command("search a grid of settings on validation rows", [flags.SweepFlags], trains=True),
    "export": Command("write an ONNX model, perhaps int8", [flags.ExportFlags], ("run",)),
    "push": Command("upload a run to the Hub", [flags.PushFlags], ("run", "repo")),
}
OVERVIEW = "\n".join(
    [
        "Fine-tune a text encoder with (1−λ)·cross-entropy + λ·supervised contrastive loss.\n",
        "  scl-finetune --task demo",
        "  scl-finetune --train tickets.xlsx --output-dir runs/tickets",
        "  scl-finetune predict runs/tickets new.csv --output labelled.csv\n",
        "commands, each with its own --help:",
        *(f"  {name:<10}{command.purpose}" for name, command in COMMANDS.items()),
    ]
)


def parser_for(name: str) -> flags.Parser:
    command, program = COMMANDS[name], "scl-finetune" + f" {name}" * (name != "train")
    operands = [OPERANDS[operand].get("metavar", operand.upper()) for operand in command.operands]
    parser = flags.Parser(
        program,
        usage=" ".join([program, *operands, "[options]"]),
        description=OVERVIEW if name == "train" else command.purpose,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    for operand in command.operands:
        parser.add_argument(operand, **OPERANDS[operand])
    for group in [*command.own, *(GROUPS if command.trains else [])]:
        flags.add_group(parser, group)
    return parser


def _run(words: list[str]) -> None:
    name = words.pop(0) if words and not words[0].startswith("-") else "train"
    if name not in COMMANDS:
        hint = suggestion(name, COMMANDS) or " To train on a file, use --train FILE."
        raise SCLError(f"There is no command {name!r}.{hint} The commands: {', '.join(COMMANDS)}.")
    values = vars(parser_for(name).parse_intermixed_args(words))

    from ..config import convert, gather
    from . import commands

    own = {spec.name: spec.type for group in COMMANDS[name].own for spec in fields(group)}
    typed = {key: convert(flag(key), values.pop(key), kind) for key, kind in own.items() if key in values}
    with explaining_memory("Use a smaller model, or --device cpu."):
        getattr(commands, name)(**typed, **gather(values) if COMMANDS[name].trains else values)
    sys.stdout.flush()


def main(argv: list[str]) -> int:
    try:
        _run(list(argv) or ["--help"])
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except SCLError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def script(argv: list[str] | None = None) -> NoReturn:
    """`main` as a process of its own, whose settings are ours to choose."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Importing torch and transformers makes millions of objects, which the collector would walk again and again.
    gc.set_threshold(200_000)
    status = main(sys.argv[1:] if argv is None else argv)
    gc.freeze()
    sys.exit(status)
