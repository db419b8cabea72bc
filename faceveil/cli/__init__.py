"""The command line. Each command takes the arguments of the Python function with the same name."""

import argparse
from collections.abc import Sequence

import faceveil
from faceveil.cli import arguments, commands, recognition
from faceveil.core.program import run_as_program

# For each command: its summary, the function that declares its arguments, and the function that runs it.
COMMANDS = {
    "init": ("create a DVC project in a new git repository", arguments.add_init_arguments, commands.run_init),
    "embed": ("align photos and extract their templates", arguments.add_embed_arguments, commands.run_embed),
    "download": ("download auxiliary photos", arguments.add_download_arguments, commands.run_download),
    "fit": ("fit a privacy head on a store of templates", arguments.add_fit_arguments, commands.run_fit),
    "protect": ("apply a head to templates", arguments.add_protect_arguments, commands.run_protect),
    "rekey": ("give a head a new secret key", arguments.add_rekey_arguments, commands.run_rekey),
    "fuse": ("merge a backbone and its head into one model", arguments.add_fuse_arguments, commands.run_fuse),
    "audit": ("measure leakage, accuracy and fairness", arguments.add_audit_arguments, commands.run_audit_command),
    "verify": ("compare a probe with one subject", recognition.add_verify_arguments, recognition.run_verify),
    "search": ("find a probe's subject in a gallery", recognition.add_search_arguments, recognition.run_search),
    "inspect": (
        "describe a head, a fused model or a templates file",
        arguments.add_inspect_arguments,
        commands.run_inspect,
    ),
    "schema": (
        "print the JSON schema of an audit or of a file's record",
        arguments.add_schema_arguments,
        commands.run_schema,
    ),
    "cache": (
        "show the location and size of the cache of face crops and templates",
        arguments.add_cache_arguments,
        commands.run_cache,
    ),
}


class _VersionAction(argparse.Action):
    """Prints the version. The action of argparse would read the package metadata on every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(parser.prog, faceveil.__version__)
        parser.exit()


def main(command_line: Sequence[str] | None = None) -> None:
    """Parse `command_line`, which is `sys.argv[1:]` by default, and run its command."""
    options = vars(build_parser().parse_args(command_line))
    with run_as_program():
        options.pop("run")(**options)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. An omitted option is left out, so that the API's default applies."""
    parser = argparse.ArgumentParser(prog="faceveil", description=faceveil.__doc__)
    parser.add_argument("--version", action=_VersionAction, nargs=0, default=argparse.SUPPRESS, help="show the version")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (summary, add_arguments, run_command) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        subparser.set_defaults(run=run_command)
        add_arguments(subparser.add_argument)
    return parser
