"""The clouds' stores, as emulators on loopback. Every client gets explicit credentials."""

import base64
import json
import os
import subprocess
from contextlib import contextmanager

import boto3

from integration import servers
from integration.node import software
from integration.node.cache import cached

AZURE_KEY = base64.b64encode(b"not-a-secret").decode()
_AZURITE = "azurite@3.37.0"


def _programs():
    return software.from_conda("emulators", ["minio-server", "nodejs 22.*"]) / "bin"


@contextmanager
def minio(folder):
    (port,) = servers.free_ports(1)
    login = {"MINIO_ROOT_USER": servers.USER, "MINIO_ROOT_PASSWORD": servers.PASSWORD}
    options = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_SITE_REGION": "eu-west-1"}
    command = [_programs() / "minio", "server", f"--address=127.0.0.1:{port}", folder / "data"]
    environment = {"HOME": str(folder), **login, **options}
    with servers.running(command, folder, "127.0.0.1", port, env=environment) as server:
        session = boto3.Session(servers.USER, servers.PASSWORD, region_name="eu-west-1")
        server.client = session.client("s3", endpoint_url=f"http://{server.address}")
        server.client.create_bucket(Bucket=servers.BUCKET)
        yield server


@contextmanager
def gcs(folder):
    """Google's XML API is S3's, but for an exclusive write's header. nginx translates that."""
    (folder / "minio").mkdir()
    with minio(folder / "minio") as server:
        places = [f"arn:aws:s3:::{servers.BUCKET}{below}" for below in ("", "/*")]
        everyone = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": places}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [everyone]})
        server.client.put_bucket_policy(Bucket=servers.BUCKET, Policy=policy)
        above = 'map $http_x_goog_if_generation_match $absent { 0 "*"; default ""; }'
        rules = f"""client_max_body_size 0; proxy_pass http://{server.address};
            proxy_set_header If-None-Match $absent; proxy_set_header Authorization "";"""
        with servers.nginx(folder, above, rules) as front:
            yield front


@contextmanager
def azurite(folder):
    path = f"{_programs()}:{os.environ['PATH']}"

    def install(target):
        command = ["npm", "install", "--silent", "--ignore-scripts", f"--prefix={target}", _AZURITE]
        subprocess.run(command, env=os.environ | {"PATH": path}, check=True)

    (port,) = servers.free_ports(1)
    command = [cached("azurite", _AZURITE, install) / "node_modules/.bin/azurite-blob", "--silent"]
    command += [f"--blobPort={port}", "--disableTelemetry", "--skipApiVersionCheck"]
    environment = {"PATH": path, "AZURITE_ACCOUNTS": f"{servers.USER}:{AZURE_KEY}"}
    with servers.running(command, folder, "127.0.0.1", port, env=environment) as server:
        url = f"http://{server.address}/{servers.USER}"
        options = [f"--azureblob-endpoint={url}", f"--azureblob-account={servers.USER}"]
        make = [servers.program("rclone"), "--config=", "mkdir", f":azureblob:{servers.BUCKET}"]
        subprocess.run([*make, *options, f"--azureblob-key={AZURE_KEY}"], check=True)
        yield server
