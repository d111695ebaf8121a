"""Every `warmpod` command line in the manual parses. test_docs.py checks the links."""

import re
import shlex
from pathlib import Path

import pytest

from warmpod.cli import main
from warmpod.cli.kubectl import main as plugin

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", TOP / "CONTRIBUTING.md", *sorted((TOP / "docs").rglob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# The name of a fingerprint field.
NOT_A_COMMAND = "warmpod guest"


def in_shell_blocks(page):
    script = "".join(code for language, code in FENCED.findall(page) if language == "sh")
    return re.findall(
        r"^ *(?:\S*node-exec )?((?:kubectl )?warmpod .*)", script.replace("\\\n", ""), re.M
    )


def in_prose(page):
    spans = (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCED.sub("", page)))
    starts = "warmpod ", "kubectl warmpod "
    commands = (span for span in spans if span.startswith(starts) and span != NOT_A_COMMAND)
    return [line for command in commands for line in expanded(command)]


def expanded(synopsis):
    """A command line for each alternative, with all of the optional parts."""
    group = re.search(r"\[([^]]*)\]", synopsis)
    if not group:
        return [synopsis.replace("…", "").replace("SHELL", "bash")]
    before, after = synopsis[: group.start()], synopsis[group.end() :]
    return [line for choice in group[1].split(r"\|") for line in expanded(before + choice + after)]


def parses(line):
    try:
        words = shlex.split(line.partition(" >")[0].removeprefix("kubectl "), comments=True)
        (plugin if line.startswith("kubectl") else main).parser().parse_args(words[1:])
    except SystemExit as stop:
        return not stop.code
    return True


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_shell_blocks_parse(page):
    assert [line for line in in_shell_blocks(page.read_text()) if not parses(line)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_prose_parse_once_they_have_their_operands(page):
    def can_parse(line):
        return any(parses(line + " operand" * count) for count in range(3))

    assert [line for line in in_prose(page.read_text()) if not can_parse(line)] == []


def test_wrong_commands_are_found_and_refused():
    page = (
        "Run `warmpod\nlist` or `warmpod key [ls\\|drop KEY]`.\n"
        "   ```sh\n   warmpod ls -n prod  # fine\n   warmpod gc \\\n--now\n   ```\n"
    )

    verdicts = {line: parses(line) for line in in_prose(page) + in_shell_blocks(page)}

    assert verdicts == {
        "warmpod list": False,
        "warmpod key ls": True,
        "warmpod key drop KEY": False,
        "warmpod ls -n prod  # fine": True,
        "warmpod gc --now": False,
    }
