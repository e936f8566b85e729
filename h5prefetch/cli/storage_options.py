"""The flag that commands have in place of `storage_options`."""

import argparse


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        "-o",
        dest="storage_options",
        action="append",
        default=[],
        type=_pair,
        metavar="KEY=VALUE",
        help="for URLs; others can see a command line, so give keys in the store's variables",
    )


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("give KEY=VALUE, such as skip_signature=true")
    return key, value
