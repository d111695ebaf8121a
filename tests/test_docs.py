"""The manual and the examples keep up with the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from google.protobuf import descriptor_pb2

from tests import reference
from warmpod.api import annotations
from warmpod.cri_proxy import cri_pb2

TOP = Path(__file__).parents[1]
PAGES = [*sorted(TOP.glob("*.md")), *sorted((TOP / "docs").rglob("*.md"))]


@pytest.mark.parametrize("name", reference.WRITERS)
def test_reference_is_what_the_code_gives(name):
    assert (reference.FOLDER / name).read_text() == reference.page(name), "run: make reference"


def test_pages_that_a_newcomer_reads_stay_short():
    pages = [TOP / "README.md", *(TOP / "docs").glob("*.md"), *(TOP / "docs/guides").iterdir()]

    assert sum(len(page.read_text().split()) for page in pages) <= 12_000


def test_readme_links_to_every_page():
    linked = {TOP / link for link in re.findall(r"\]\(([^)#]+)", (TOP / "README.md").read_text())}

    assert set(PAGES) - linked == {TOP / "README.md"}


def test_no_page_names_an_annotation_that_does_not_exist():
    named = {name for p in PAGES for name in re.findall(r"warmpod\.io/([a-z-]+)", p.read_text())}

    # The other is the chart's label for nodes.
    assert named - set(annotations.NAMES) == {"install"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def exists(target, heading):
        file = page.parent / target if target else page
        if not heading or not file.exists():
            return file.exists()
        titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        return heading in (re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles)

    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())

    assert [link for link in links if not exists(*link)] == []


@pytest.mark.parametrize("file", sorted((TOP / "configs/examples").iterdir()), ids=lambda f: f.name)
def test_example_manifest_asks_for_snapshots(file):
    template = yaml.safe_load(file.read_text())["spec"]["template"]

    assert annotations.parse(template["metadata"]["annotations"]).mode is annotations.Mode.AUTO


def test_generated_code_matches_the_proto_file(tmp_path):
    command = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        "-I.",
        f"--descriptor_set_out={tmp_path}/set",
    ]
    subprocess.run([*command, "warmpod/cri_proxy/cri.proto"], cwd=TOP, check=True)

    (fresh,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    ours = descriptor_pb2.FileDescriptorProto.FromString(cri_pb2.DESCRIPTOR.serialized_pb)

    def fields(file):
        return [
            (m.name, f.name, f.number, f.type, f.label) for m in file.message_type for f in m.field
        ]

    assert fields(ours) == fields(fresh), "run: make proto"


def test_ci_runs_each_test_that_the_manual_says_is_never_slow():
    table = (TOP / "docs/dev/testing.md").read_text().partition("never slow:")[2].split("\n\n")[1]
    listing = [sys.executable, "-m", "pytest", "--collect-only", "-m", "not slow"]
    files = [*TOP.glob("integration/test_*.py"), TOP / "integration/faults"]
    found = subprocess.check_output([*listing, "--verbosity=-1", *files], cwd=TOP, text=True)

    named = set(re.findall(r"`(test_\w+)`", table))
    assert named and named <= set(re.findall(r"::(test_\w+)", found))
