"""The entry point of `python -m faceveil`."""

from faceveil.cli import main

main()
