"""The manual and the examples keep up with the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from google.protobuf import descriptor_pb2

from cri_proxy import cri_pb2
from warmpod import annotations
from warmpod.reasons import Event, Reason

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", *sorted((TOP / "docs").glob("*.md"))]


def test_every_event_and_reason_is_in_the_troubleshooting_page():
    page = (TOP / "docs/troubleshooting.md").read_text()

    assert [item.value for item in (*Event, *Reason) if f"`{item.value}`" not in page] == []


def test_every_annotation_is_in_its_page():
    page = (TOP / "docs/annotations.md").read_text()

    assert [name for name in annotations.NAMES if f"`warmpod.io/{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []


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
    subprocess.run([*command, "cri_proxy/cri.proto"], cwd=TOP, check=True)

    (fresh,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    ours = descriptor_pb2.FileDescriptorProto.FromString(cri_pb2.DESCRIPTOR.serialized_pb)

    def fields(file):
        return [
            (m.name, f.name, f.number, f.type, f.label) for m in file.message_type for f in m.field
        ]

    assert fields(ours) == fields(fresh), "run: make proto"
