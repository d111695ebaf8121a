"""Label selectors, as `kubectl -l` takes them."""

import re
from collections.abc import Callable, Mapping

from warmpod.api.errors import WarmpodError, quoted

Selector = Callable[[Mapping[str, str]], bool]

_MAX_LENGTH = 4096
_TERM = re.compile(
    r"!\s*(?P<absent>[\w./-]+)|(?P<key>[\w./-]+)"
    r"(\s*(?P<sign>==?|!=)\s*(?P<value>[\w.-]*)|\s+(?P<word>in|notin)\s*\((?P<values>[\w.,\s-]*)\))?"
)


def parse(text: str) -> Selector:
    parts = re.split(r",(?![^()]*\))", text[:_MAX_LENGTH]) if text.strip() else []
    terms = [term for part in parts if (term := _TERM.fullmatch(part.strip()))]
    if len(terms) < len(parts) or len(text) > _MAX_LENGTH:
        raise WarmpodError(
            f"{quoted(text)} is not a label selector", "Write it as in app=llm,tier!=test."
        )
    return lambda labels: all(_holds(term, labels) for term in terms)


def _holds(term: re.Match[str], labels: Mapping[str, str]) -> bool:
    if term["absent"]:
        return term["absent"] not in labels
    if not (test := term["sign"] or term["word"]):
        return term["key"] in labels
    values = [value.strip() for value in (term["value"] or term["values"] or "").split(",")]
    return (labels.get(term["key"]) in values) != (test in ("!=", "notin"))
