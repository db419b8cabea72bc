"""Extraction of the code examples from the documentation's Markdown pages."""

import re
import shlex


def read_code_blocks(page, language):
    """Return the contents of the fenced code blocks of `language` in the file `page`."""
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


def read_commands(page):
    """Return the argument list of each `faceveil` command in the shell blocks of the file `page`."""
    lines = (line for block in read_code_blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("faceveil ")]
