"""Find the pod templates in Kubernetes manifests, and the line of each of their fields."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import yaml

from warmpod.api.annotations import PREFIX
from warmpod.api.errors import WarmpodError, printable

MAX_BYTES = 16 << 20
MAX_DEPTH = 100
# In one file. Each takes about 400 bytes.
MAX_VALUES = 400_000
# In one pod template, and in all of a file's, with their aliases expanded.
MAX_IN_POD, MAX_IN_PODS = 20_000, 200_000

YamlPath = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
# These hold schemas and text, in which anything may look like a pod.
_WITHOUT_PODS = ("CustomResourceDefinition", "ConfigMap", "Secret")
# Kubernetes makes these kinds' pods from the template at this path, and changes nothing in it.
TEMPLATE_PATHS = {
    "Pod": (),
    "PodTemplate": ("template",),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    **dict.fromkeys(
        ("DaemonSet", "Deployment", "Job", "ReplicaSet", "ReplicationController", "StatefulSet"),
        ("spec", "template"),
    ),
}
_BUILT_IN_GROUPS = ("", "apps", "batch")
_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "template", "annotations", "items")
_JOB_FIELDS = ("parallelism", "completionMode")
REFUSED = "Kubernetes would refuse that too."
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
    lines: dict[YamlPath, int]
    # The annotations of the object around the template, with their lines.
    outer_annotations: dict[str, int]
    # Of a Job that runs several pods at once, and gives them no index.
    is_unindexed_parallel: bool

    def line(self, *path: str | int) -> int:
        """Of the field, or of the nearest one above it."""
        return next(
            self.lines[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self.lines
        )


class Contents(NamedTuple):
    templates: list[Template]
    # The line, kind and name of each annotated object whose pods have no template in it.
    unread: list[tuple[int, str, str]]


def read(data: bytes, file: str) -> Contents:
    """YAML or JSON. Raises WarmpodError with the file's name and the line."""
    if len(data) > MAX_BYTES:
        raise WarmpodError(f"{file}: larger than {MAX_BYTES >> 20} MiB", "Check it in parts.")
    data = _SURROGATE.sub(rb"\\ufffd", data)
    try:
        _require_small(data, file)
        search = _Search(file)
        documents = list(yaml.compose_all(data, yaml.CSafeLoader))
        found = [each for document in documents for each in search.in_document(document)]
        return Contents(found, search.unread)
    except RecursionError:
        # Aliases can nest deeper than the text does.
        raise _too_deep(file, 1) from None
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


def _require_small(data: bytes, file: str) -> None:
    """The library composes by recursion in C, which a deep file would crash."""
    depth = values = 0
    for event in yaml.parse(data, yaml.CSafeLoader):
        values += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH and event.start_mark:
            raise _too_deep(file, event.start_mark.line + 1)
        if values > MAX_VALUES:
            raise WarmpodError(f"{file}: more than {MAX_VALUES:,} values", "Check it in parts.")


def misspelling(name: str, known: Iterable[str]) -> str:
    """The known name that differs from this one only in case, dashes or underscores, if any."""
    plain = re.sub("[-_]", "", name).lower()
    return next((each for each in known if each != name and each.lower() == plain), "")


def _too_deep(file: str, line: int) -> WarmpodError:
    detail = f"{file}:{line}: nested more than {MAX_DEPTH} levels deep"
    return WarmpodError(detail, "Check that it is a manifest, and that no alias contains itself.")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


class _Search:
    def __init__(self, file: str) -> None:
        self._file, self._constructor = file, yaml.constructor.SafeConstructor()
        self.unread: list[tuple[int, str, str]] = []
        self._values = self._inherited = 0
        self._seen: set[int] = set()
        self._scanned: set[int] = set()
        self._merged: dict[int, dict[str, tuple[yaml.Node, yaml.Node]]] = {}

    def in_document(self, document: yaml.Node) -> Iterator[Template]:
        if isinstance(document, yaml.ScalarNode) and document.tag != f"{_TAG}null":
            raise WarmpodError(
                f"{self._file}:{_line(document)}: this is text, and not a Kubernetes object",
                "Give manifests, or the output of `helm template`.",
            )
        for item in document.value if isinstance(document, yaml.SequenceNode) else [document]:
            if item.tag != f"{_TAG}null":
                self._require_spelling(item)
                for field in ("kind", "apiVersion"):
                    if not self._text(item, field):
                        raise self._refused(item, f"this object has no {field}")
        return self._search(document, None)

    def _refused(self, node: yaml.Node, what: str) -> WarmpodError:
        return WarmpodError(f"{self._file}:{_line(node)}: {printable(what)}", REFUSED)

    def _require_spelling(self, node: yaml.Node | None) -> None:
        for name, (key, _) in self._fields(node).items():
            if meant := misspelling(name, _TOP_FIELDS + _JOB_FIELDS):
                raise self._refused(key, f"{name} must be written {meant}")

    def _require_understood(self, node: yaml.Node) -> None:
        """For an object. Of two that lack a --- between them, only the second would be read."""
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for key, _ in reversed(node.value if names.count("kind") > 1 else []):
            if key.value == "kind":
                detail = f"{self._file}:{_line(key)}: this object has a second kind"
                raise WarmpodError(detail, "Put a line of --- between two manifests.")
        self._require_spelling(node)
        kind, group = self._text(node, "kind"), self._text(node, "apiVersion").rpartition("/")[0]
        if group not in _BUILT_IN_GROUPS:
            return
        if meant := misspelling(kind, TEMPLATE_PATHS):
            raise self._refused(node, f"kind {kind} must be written {meant}")
        if kind in TEMPLATE_PATHS:
            path = (*TEMPLATE_PATHS[kind], "spec", "containers")
            for depth in range(len(path) + 1):
                if not self._at(node, *path[:depth]):
                    raise self._refused(node, f"this {kind} has no {'.'.join(path[:depth])}")
                self._require_spelling(self._at(node, *path[:depth]))

    def _search(self, node: yaml.Node, owner: yaml.Node | None) -> Iterator[Template]:
        if id(node) in self._seen or isinstance(node, yaml.ScalarNode):
            return
        kind = self._text(node, "kind")
        # A reference to an object has its kind too, and no metadata.
        is_object = kind and self._text(node, "apiVersion") and self._at(node, "metadata")
        if not (is_object or (kind and not owner)):
            yield from self._search_inside(node, owner)
            return
        self._require_understood(node)
        found = [] if kind in _WITHOUT_PODS else list(self._search_inside(node, node))
        if not found and kind not in _WITHOUT_PODS and self._mentions_us(node):
            self.unread.append((_line(node), kind, self._text(node, "metadata", "name")))
        yield from found

    def _mentions_us(self, node: yaml.Node) -> bool:
        """Whether it has one of warmpod's annotations anywhere."""
        pending = [node]
        for each in pending:
            is_list = isinstance(each, yaml.SequenceNode)
            fields = self._fields(each)
            for name, (_, value) in fields.items():
                # Charts and operators also call it podAnnotations.
                marks = self._fields(value) if name.lower().endswith("annotations") else {}
                if any(mark.lower().startswith(PREFIX) for mark in marks):
                    return True
            if id(each) not in self._scanned:
                self._scanned.add(id(each))
                pending += each.value if is_list else [value for _, value in fields.values()]
        return False

    def _search_inside(self, node: yaml.Node, owner: yaml.Node | None) -> Iterator[Template]:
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
        lines: dict[YamlPath, int] = {(): _line(node)}
        pod = {}
        self._require_spelling(node)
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
        kind = self._text(owner, "kind")
        is_parallel = kind in ("Job", "CronJob") and self._is_unindexed_parallel(owner)
        return Template(kind, name, pod, lines, marks, is_parallel)

    def _is_unindexed_parallel(self, owner: yaml.Node) -> bool:
        job = self._at(owner, "spec", "jobTemplate") or owner
        count = self._at(job, "spec", "parallelism")
        if count is None or count.tag == f"{_TAG}null":
            return False
        if count.tag != f"{_TAG}int":
            raise self._refused(count, "parallelism must be a whole number")
        is_indexed = self._text(job, "spec", "completionMode") == "Indexed"
        return count.value not in ("0", "1") and not is_indexed

    def _value(self, node: yaml.Node, path: YamlPath, lines: dict[YamlPath, int]) -> Any:
        lines.setdefault(path, _line(node))
        if len(path) > MAX_DEPTH:
            raise _too_deep(self._file, _line(node))
        self._values += 1
        if len(lines) > MAX_IN_POD or self._values > MAX_IN_PODS:
            limits = f"{MAX_IN_POD:,} values in a pod, or {MAX_IN_PODS:,} in all pods"
            detail = f"{self._file}:{lines[()]}: more than {limits}"
            raise WarmpodError(detail, "Check its aliases, or check the file in parts.")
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
            self._inherited += len(inherited)
            if self._inherited > MAX_VALUES:
                detail = f"{self._file}:{_line(node)}: << merges more than {MAX_VALUES:,} values"
                raise WarmpodError(detail, "Check its aliases.")
        return self._merged[id(node)]

    def _at(self, node: yaml.Node | None, *path: str) -> yaml.Node | None:
        for name in path:
            node = self._fields(node).get(name, (None, None))[1]
        return node

    def _text(self, node: yaml.Node, *path: str) -> str:
        found = self._at(node, *path)
        return str(found.value) if isinstance(found, yaml.ScalarNode) else ""
