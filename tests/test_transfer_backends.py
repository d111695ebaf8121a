"""What the S3 and registry backends send, checked against fakes."""

import io

import pytest
from botocore.stub import Stubber

from warmpod.api import address
from warmpod.transfer.backends import connect
from warmpod.transfer.backends.s3 import S3


@pytest.mark.parametrize("store", ["/mnt/share", "s3://bucket", "oci://registry.example/a"])
def test_library_of_each_kind_of_store_loads(store):
    connect.load_library(address.store(store))


def test_s3_records_are_read_and_listed_under_the_prefix(monkeypatch, tmp_path):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"AWS_{name}", "fake")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    remote, key = S3(address.store("s3://bucket/team")), "team/records/one"

    with Stubber(remote._client) as stub:
        stub.add_response(
            "get_object", {"Body": io.BytesIO(b"1")}, {"Bucket": "bucket", "Key": key}
        )
        stub.add_response("list_objects_v2", {"Contents": [{"Key": key}]})

        assert (remote.read("one"), remote.names("")) == (b"1", ["one"])
