"""The manual and the examples keep up with the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from google.protobuf import descriptor_pb2

from tests import workloads_page
from warmpod.api import annotations, config
from warmpod.api.events import Event, Reason
from warmpod.api.settings import Settings
from warmpod.cli import main
from warmpod.cri_proxy import cri_pb2
from warmpod.cri_proxy.status import disk_use, metrics
from warmpod.cri_proxy.status.counters import Totals

TOP = Path(__file__).parents[1]
PAGES = [*sorted(TOP.glob("*.md")), *sorted((TOP / "docs").glob("*.md"))]


def test_every_event_and_reason_is_in_the_troubleshooting_page():
    page = (TOP / "docs/troubleshooting.md").read_text()

    assert [item.value for item in (*Event, *Reason) if f"`{item.value}`" not in page] == []


def test_every_annotation_is_in_its_page():
    page = (TOP / "docs/annotations.md").read_text()

    assert [name for name in annotations.NAMES if f"`warmpod.io/{name}`" not in page] == []


def test_no_page_names_an_annotation_that_does_not_exist():
    named = {name for p in PAGES for name in re.findall(r"warmpod\.io/([a-z-]+)", p.read_text())}

    # The other is the chart's label for nodes.
    assert named - set(annotations.NAMES) == {"install"}


def test_troubleshooting_page_has_no_reason_that_does_not_exist():
    page = (TOP / "docs/troubleshooting.md").read_text()
    rows = set(re.findall(r"^\| `([A-Z]\w+)`", page, re.MULTILINE))

    assert rows
    assert rows <= {item.value for item in (*Event, *Reason)}


def test_config_page_has_every_key_at_its_real_default():
    page = (TOP / "docs/config.md").read_text().partition("## Keys")[2]
    rows = dict(re.findall(r"^\| `([\w.]+)` \| (?:`(.+?)`)?", page, re.MULTILINE))
    defaults = "\n".join(f"{key} = {value}" for key, value in rows.items() if value)

    assert config.parse(defaults.encode(), "config.md") == Settings()
    assert rows.keys() == config.KEYS.keys()


def test_workloads_page_has_the_surveys_own_tables():
    page = workloads_page.PAGE.read_text()

    assert page == workloads_page.current(page), "run: python -m tests.workloads_page"


def test_every_command_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    commands = re.findall(r"^    (\w+)", main.parser().format_help(), re.MULTILINE)

    assert commands
    assert [name for name in commands if f"warmpod {name}" not in manual] == []


def test_monitoring_page_lists_the_metrics_that_exist(node):
    registry = metrics.for_scrape(Totals(), True, "", disk_use.measure(node))
    families = [family for family in registry.collect() if family.name.startswith("warmpod_")]
    page = (TOP / "docs/monitoring.md").read_text()

    assert set(re.findall(r"`(warmpod_\w+?)(?:_total)?`", page)) == {f.name for f in families}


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
