"""The ``tnlib`` command."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any, NoReturn

import tnlib
from tnlib.cli import commands

_DATA = (
    "digits, mnist, fashion-mnist, or an .npz file of x and y, and perhaps x_val and y_val, and "
    "x_test and y_test"
)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _add_data(parser: ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--data",
        default=default,
        required=default is None,
        help=_DATA + (f" (default: {default})" if default else ""),
    )
    parser.add_argument(
        "--root", default="data", metavar="DIR", help="where data sets are kept (default: data)"
    )
    parser.add_argument("--device", help="cpu, cuda or mps (default: the best that works)")
    tasks = parser.add_mutually_exclusive_group()
    for task, meaning in (("classification", "classes"), ("regression", "amounts")):
        text = f"take y as {meaning}; a trained model remembers this"
        tasks.add_argument(f"--{task}", dest="task", action="store_const", const=task, help=text)


def _add_output(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="the .safetensors file to write"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument("--seed", type=int, default=0, help="for all random choices (default: 0)")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def _add_train(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_output(parser)
    add = parser.add_argument
    add("--model", choices=["mps", "rpn"], default="mps", help="the family (default: mps)")
    add(
        "--bond-dim",
        type=int,
        default=10,
        metavar="N",
        help="mps: the size of the bonds (default: 10)",
    )
    add(
        "--embedding",
        choices=list(commands.EMBEDDINGS),
        default="poly",
        help="mps: for inputs in [0, 1] (default: poly)",
    )
    add(
        "--dim",
        type=int,
        default=3,
        metavar="N",
        help="mps: the size of the embedding (default: 3)",
    )
    add(
        "--rank", type=int, default=5, metavar="N", help="rpn: the rank of the weights (default: 5)"
    )
    add("--epochs", type=int, default=10, metavar="N", help="passes over the data (default: 10)")
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="samples per step (default: what suits the model)",
    )
    add("--lr", type=float, help="the peak learning rate (default: what suits the model)")
    add(
        "--validation",
        type=float,
        metavar="FRACTION",
        help="hold out this share of the data, to pick the best epoch and for prune --max-drop",
    )


def _add_prune(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_output(parser)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--max-params", type=int, metavar="N", help="the size to reach")
    target.add_argument(
        "--keep", type=float, metavar="FRACTION", help="the share of the parameters to keep"
    )
    target.add_argument(
        "--max-drop",
        type=float,
        metavar="FRACTION",
        help="the validation accuracy that may be lost; 0.01 is one point",
    )
    parser.add_argument(
        "--retrain", action="store_true", help="prune in rounds, and retrain after each"
    )
    parser.add_argument(
        "--epochs",
        type=int,
        default=2,
        metavar="N",
        help="of retraining in each round (default: 2)",
    )


def _parser() -> ArgumentParser:
    parser = _Parser(prog="tnlib", description="Train, prune and inspect tensor-network models.")
    parser.add_argument("--version", action="version", version=f"tnlib {tnlib.__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str, example: str) -> ArgumentParser:
        own = choices.add_parser(
            name,
            help=text,
            description=f"{text[0].upper()}{text[1:]}.",
            epilog=f"example: tnlib {name} {example}",
        )
        own.set_defaults(run=run)
        if example.startswith("mps."):
            own.add_argument("file", help="a model from tnlib train or tnlib.save")
        return own

    _add_data(
        command("demo", commands.demo, "train, prune and retrain an MPS", "--data mnist"), "digits"
    )
    _add_train(
        command("train", commands.train, "train a new model", "--data digits -o mps.safetensors")
    )
    _add_prune(
        command(
            "prune",
            commands.prune,
            "make a model smaller",
            "mps.safetensors --data digits --keep 0.5 -o small.safetensors",
        )
    )
    _add_data(
        command(
            "eval",
            commands.evaluate,
            "measure a model, on the test split if there is one",
            "mps.safetensors --data digits",
        )
    )
    command("info", commands.info, "describe a model file", "mps.safetensors")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (OSError, ValueError, TypeError, ArithmeticError, MemoryError, RuntimeError) as error:
        print(f"tnlib: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tnlib: interrupted", file=sys.stderr)
        return 130
    return 0
