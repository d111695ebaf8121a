"""python -m integration.gpu_kit.keep RECORD NAME: add a real run to the repository's records.

It also writes their table into the manual. With neither argument, it does only that.
"""

import json
import re
import sys
from pathlib import Path

from integration.gpu_kit import record, table
from integration.node.paths import REPO

RECORDS = REPO / "integration/gpu_records"
PAGE = REPO / "docs/details/gpu.md"
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")
_FAKE_MODEL = "Stand-in"


def objection(data):
    """Why it is not the record of a run on a real GPU. Empty if it is."""
    if not isinstance(data, dict) or data.get("format") != record.FORMAT:
        return "it is not a record of this kit"
    if data.get("rehearsal") is not False:
        return "it is from a rehearsal"
    models = [gpu["model"] for gpu in data.get("hardware", {}).get("gpus", [])]
    if not models or not data.get("versions", {}).get("driver"):
        return "it names no GPU, or no driver"
    if any(_FAKE_MODEL in model for model in models):
        return "its GPU is the fake driver's"
    return ""


def load(folder=RECORDS):
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def add(source, name, folder=RECORDS):
    """Byte for byte. Raises ValueError."""
    if not _NAME.fullmatch(name):
        raise ValueError("NAME takes lower-case letters, digits, dots and dashes, as in h100-580")
    content = Path(source).read_bytes()
    if why := objection(json.loads(content)):
        raise ValueError(f"{source} is refused: {why}")
    if (target := folder / f"{name}.json").exists():
        raise ValueError(f"{target} exists; choose another NAME")
    target.write_bytes(content)


def main(source="", name=""):
    try:
        table.placed(page := PAGE.read_text(), "")
        if source or name:
            add(source, name)
        PAGE.write_text(table.placed(page, table.of(load())))
    except (ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
