"""Reads the file that its first argument names, or every file of that folder."""

import hashlib
import sys
from pathlib import Path

from serve import serve

source = Path(sys.argv[1])
files = sorted(source.iterdir()) if source.is_dir() else [source]
content = b"".join(file.read_bytes() for file in files)
loaded = content.decode() if len(content) < 100 else hashlib.sha256(content).hexdigest()
del files, content


def weights():
    return loaded


serve(weights)
