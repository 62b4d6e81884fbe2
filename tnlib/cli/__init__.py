"""The ``tnlib`` command."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import NoReturn

import tnlib
from tnlib.cli import commands

_DATA = (
    "a CSV file; digits, mnist or fashion-mnist; or an .npz file of x and y, and perhaps x_val and "
    "y_val, and x_test and y_test"
)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _number(
    parser: ArgumentParser, flag: str, default: int | None, text: str, kind: type = int
) -> None:
    text += f" (default: {'what suits the model' if default is None else default})"
    parser.add_argument(flag, type=kind, default=default, metavar="N", help=text)


def _add_data(parser: ArgumentParser, default: str | None = None) -> None:
    add, text = parser.add_argument, _DATA + (f" (default: {default})" if default else "")
    add("--data", default=default, required=default is None, help=text)
    add("--root", default="data", metavar="DIR", help="where data sets are kept (default: data)")
    add("--device", help="cpu, cuda or mps (default: the fastest for this model)")
    tasks = parser.add_mutually_exclusive_group()
    for task, meaning in (("classification", "classes"), ("regression", "amounts")):
        text = f"take y as {meaning}; a trained model remembers this"
        tasks.add_argument(f"--{task}", dest="task", action="store_const", const=task, help=text)


def _add_csv(parser: ArgumentParser, has_target: bool = True) -> None:
    add = parser.add_argument_group("CSV files").add_argument
    if has_target:
        add(
            "--target", metavar="COLUMN", help="the column to predict; a trained model remembers it"
        )
    add("--no-header", action="store_true", help="the file has none; call the columns 1, 2, ...")
    add("--decimal", choices=".,", metavar="MARK", help=". or , (default: what the numbers show)")
    add("--encoding", help="such as cp1251 (default: UTF-8, UTF-16 or Western Windows)")


def _add_output(parser: ArgumentParser, kind: str) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FILE", help=f"the {kind} file to write")
    add("--overwrite", action="store_true", help="replace that file if it exists")


def _add_predict(parser: ArgumentParser) -> None:
    parser.add_argument("--data", required=True, help="a CSV file with the model's columns")
    _add_output(parser, "CSV")
    _add_csv(parser, has_target=False)


def _add_data_and_output(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_output(parser, ".safetensors")
    _add_csv(parser)
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    _number(parser, "--seed", 0, "for all random choices")


def _add_train(parser: ArgumentParser) -> None:
    _add_data_and_output(parser)
    add = parser.add_argument
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--model", choices=["mps", "rpn"], default="mps", help="the family (default: mps)")
    text = "a tinyBIG file that gives the model, and its optimizer, loss, epochs and batch size"
    choice("--config", metavar="FILE", help=text)
    text = "mps: for inputs in [0, 1] (default: poly)"
    add("--embedding", choices=list(commands.EMBEDDINGS), help=text)
    add("--dim", type=int, metavar="N", help="mps: the size of the embedding (default: 3)")
    add(
        "--bond-dim",
        type=int,
        metavar="N",
        help="mps: the size of the bonds (default: 10, or 12 for a CSV file)",
    )
    _number(parser, "--rank", 5, "rpn: the rank of the weights")
    add(
        "--epochs",
        type=int,
        metavar="N",
        help="passes over the data (default: 10, or what suits a CSV file)",
    )
    text = "a column of a CSV file that is no input; may be repeated"
    add("--ignore", action="append", default=[], metavar="COLUMN", help=text)
    _number(parser, "--batch-size", None, "samples per step")
    _number(parser, "--lr", None, "the peak learning rate", float)
    text = (
        "hold out this share of the data, to pick the best epoch and for prune --max-drop; of a CSV "
        "file, to measure the result (default: 0.2)"
    )
    add("--validation", type=float, metavar="FRACTION", help=text)


def _add_prune(parser: ArgumentParser) -> None:
    _add_data_and_output(parser)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--max-params", type=int, metavar="N", help="the size to reach")
    add("--keep", type=float, metavar="FRACTION", help="the share of the parameters to keep")
    text = "the validation accuracy that may be lost; 0.01 is one point"
    add("--max-drop", type=float, metavar="FRACTION", help=text)
    text = "prune in rounds, and retrain after each"
    parser.add_argument("--retrain", action="store_true", help=text)
    text = "keep all inputs and units whole"
    parser.add_argument("--bonds-only", action="store_true", help=text)
    _number(parser, "--epochs", 2, "of retraining in each round")


def _parser() -> ArgumentParser:
    parser = _Parser(prog="tnlib", description="Train, prune and use tensor-network models.")
    parser.add_argument("--version", action="version", version=f"tnlib {tnlib.__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Namespace], None], example: str) -> ArgumentParser:
        epilog = f"example: tnlib {name} {example}".rstrip()
        own = choices.add_parser(name, help=run.__doc__, description=run.__doc__, epilog=epilog)
        own.set_defaults(run=run)
        if example.startswith("mps."):
            own.add_argument("file", help="a model from tnlib train or tnlib.save")
        return own

    _add_data(command("demo", commands.demo, "--data mnist"), "digits")
    _add_train(command("train", commands.train, "--data digits -o mps.safetensors"))
    example = "mps.safetensors --data digits"
    _add_prune(command("prune", commands.prune, f"{example} --keep 0.5 -o small.safetensors"))
    _add_data(evaluate := command("eval", commands.evaluate, example))
    _add_csv(evaluate)
    example = "mps.safetensors --data new.csv -o predictions.csv"
    _add_predict(command("predict", commands.predict, example))
    command("info", commands.info, "mps.safetensors")
    command("doctor", commands.doctor, "")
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
