"""Suggest what a misspelt word was meant to be."""

import difflib
from collections.abc import Iterable


def nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word[:100].lower(), list(valid), n=1, cutoff=0)[0]
