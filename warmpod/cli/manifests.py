"""Find the pod templates in Kubernetes manifests, and the line of each of their fields."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from warmpod.api.errors import WarmpodError, printable

MAX_BYTES = 32 << 20
MAX_DEPTH = 100
# In one pod template, with its aliases expanded.
MAX_VALUES = 200_000

Path = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
# These hold schemas and text, in which anything may look like a pod.
_WITHOUT_PODS = ("CustomResourceDefinition", "ConfigMap", "Secret")
# JSON writes an emoji as two of these, which YAML lacks. No rule depends on such a character.
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
# What editors and web pages leave in a line, unseen.
_STRAYS = {
    b"\t": "Indent with spaces, and not with tabs.",
    "\N{NO-BREAK SPACE}".encode(): "Replace the non-breaking space with a plain one.",
    b"```": "Remove the Markdown fence.",
}


class Template(NamedTuple):
    # Such as Deployment and llm.
    kind: str
    name: str
    # With `metadata` and `spec`, and without nulls, which Kubernetes drops too.
    pod: dict[str, Any]
    lines: dict[Path, int]
    # The annotations of the object around the template, with their lines.
    outer_annotations: dict[str, int]

    def line(self, *path: str | int) -> int:
        """Of the field, or of the nearest one above it."""
        return next(
            self.lines[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self.lines
        )


def templates(data: bytes, file: str) -> list[Template]:
    """YAML or JSON. Raises WarmpodError with the file's name and the line."""
    if len(data) > MAX_BYTES:
        raise WarmpodError(f"{file}: larger than {MAX_BYTES >> 20} MiB", "Check it in parts.")
    data = _SURROGATE.sub(rb"\\ufffd", data)
    try:
        _require_shallow(data, file)
        documents = list(yaml.compose_all(data, yaml.CSafeLoader))
        return [found for document in documents for found in _Document(file).search(document)]
    except yaml.MarkedYAMLError as error:
        lines = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        began = f", {error.context} from line {lines[-1]}" if error.context else ""
        near = b"".join(data.splitlines()[max(0, lines[-1] - 2) : lines[0]])
        usual = "Correct the YAML. For a chart, check the output of `helm template`."
        raise WarmpodError(
            f"{file}:{lines[0]}: {printable(f'{error.problem}{began}')}",
            next((fix for stray, fix in _STRAYS.items() if stray in near), usual),
        ) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise WarmpodError(f"{file}:{line}: {error.reason}", "Save it as UTF-8 text.") from None


def _require_shallow(data: bytes, file: str) -> None:
    """The library composes by recursion in C, which a deep file would crash."""
    depth = 0
    for event in yaml.parse(data, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH and event.start_mark:
            raise _too_deep(file, event.start_mark.line + 1)


def _too_deep(file: str, line: int) -> WarmpodError:
    detail = f"{file}:{line}: nested more than {MAX_DEPTH} levels deep"
    return WarmpodError(detail, "Check that it is a manifest, and that no alias contains itself.")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


class _Document:
    def __init__(self, file: str) -> None:
        self._file, self._constructor = file, yaml.constructor.SafeConstructor()
        self._seen: set[int] = set()
        self._merged: dict[int, dict[str, tuple[yaml.Node, yaml.Node]]] = {}

    def search(self, document: yaml.Node) -> Iterator[Template]:
        if isinstance(document, yaml.ScalarNode) and document.tag != f"{_TAG}null":
            raise WarmpodError(
                f"{self._file}:{_line(document)}: this is text, and not a Kubernetes object",
                "Give manifests, or the output of `helm template`.",
            )
        if self._text(document, "apiVersion").endswith("v1") and not self._text(document, "kind"):
            detail = f"{self._file}:{_line(document)}: this object has no kind"
            raise WarmpodError(detail, "Kubernetes would refuse that too.")
        return self._search(document, None)

    def _search(self, node: yaml.Node, owner: yaml.Node | None) -> Iterator[Template]:
        if id(node) in self._seen or isinstance(node, yaml.ScalarNode):
            return
        if self._text(node, "kind") in _WITHOUT_PODS:
            return
        if (self._text(node, "kind") and self._text(node, "apiVersion")) or not owner:
            owner = node if self._text(node, "kind") else None
        if owner and self._at(node, "spec", "containers"):
            # Any other kind with its own containers is only part of a pod that an operator makes.
            if owner is not node or self._text(node, "kind") == "Pod":
                yield self._template(node, owner)
            return
        self._seen.add(id(node))
        is_list = isinstance(node, yaml.SequenceNode)
        for child in node.value if is_list else (pair[1] for pair in self._fields(node).values()):
            yield from self._search(child, owner)

    def _template(self, node: yaml.Node, owner: yaml.Node) -> Template:
        lines: dict[Path, int] = {(): _line(node)}
        pod = {}
        for name in ("metadata", "spec"):
            if (part := self._at(node, name)) and (value := self._value(part, (name,), lines)):
                pod[name] = value
        outer = (
            self._fields(self._at(owner, "metadata", "annotations")) if owner is not node else {}
        )
        name = self._text(owner, "metadata", "name") or self._text(
            owner, "metadata", "generateName"
        )
        marks = {key: _line(pair[0]) for key, pair in outer.items()}
        return Template(self._text(owner, "kind"), name, pod, lines, marks)

    def _value(self, node: yaml.Node, path: Path, lines: dict[Path, int]) -> Any:
        lines.setdefault(path, _line(node))
        if len(path) > MAX_DEPTH:
            raise _too_deep(self._file, _line(node))
        if len(lines) > MAX_VALUES:
            detail = f"{self._file}:{lines[()]}: a pod with more than {MAX_VALUES} values"
            raise WarmpodError(detail, "Check its aliases.")
        if isinstance(node, yaml.SequenceNode):
            items = (self._value(item, (*path, n), lines) for n, item in enumerate(node.value))
            return list(items)
        if isinstance(node, yaml.MappingNode):
            found = {}
            for name, (key, child) in self._fields(node).items():
                lines[(*path, name)] = _line(key)
                if (value := self._value(child, (*path, name), lines)) is not None:
                    found[name] = value
            return found
        is_typed = node.tag.removeprefix(_TAG) in ("null", "bool", "int", "float")
        try:
            return self._constructor.construct_object(node) if is_typed else node.value
        except (ValueError, KeyError):
            return node.value

    def _fields(self, node: Any, depth: int = 0) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """The nodes of each key and its value, with those of `<<`. Of equal keys, the last wins."""
        if not isinstance(node, yaml.MappingNode):
            return {}
        if depth > MAX_DEPTH:
            raise _too_deep(self._file, _line(node))
        if id(node) not in self._merged:
            inherited, own = {}, {}
            for key, value in node.value:
                if key.tag == f"{_TAG}merge":
                    sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
                    for source in reversed(sources):
                        inherited.update(self._fields(source, depth + 1))
                elif isinstance(key, yaml.ScalarNode):
                    own[key.value] = key, value
                else:
                    raise WarmpodError(
                        f"{self._file}:{_line(key)}: a key that is not text, as in {{{{ }}}}",
                        "For a chart, check the output of `helm template`.",
                    )
            self._merged[id(node)] = inherited | own
        return self._merged[id(node)]

    def _at(self, node: yaml.Node | None, *path: str) -> yaml.Node | None:
        for name in path:
            node = self._fields(node).get(name, (None, None))[1]
        return node

    def _text(self, node: yaml.Node, *path: str) -> str:
        found = self._at(node, *path)
        return str(found.value) if isinstance(found, yaml.ScalarNode) else ""
