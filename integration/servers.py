"""Real servers for the shared stores, started in the caller's network namespace."""

import base64
import json
import os
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager

import boto3

from integration import cluster
from integration.node import software

BUCKET = "snapshots"
USER, PASSWORD = "warmpod", "not-a-secret"
# bcrypt of that password, as htpasswd writes it.
_HTPASSWD = f"{USER}:$2b$04$abcdefghijklmnopqrstuukiPfWbK4Chx2wQkrCBcuNQWm8D.wM3i"
AWS = {
    "AWS_ACCESS_KEY_ID": USER,
    "AWS_SECRET_ACCESS_KEY": PASSWORD,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def program(name):
    return software.from_conda("stores", ["seaweedfs", "rclone", "skopeo", "nginx"]) / "bin" / name


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def use_tls(server, pem):
    """For an http.server on loopback. Its key and certificate are written to `pem`."""
    make = "req -x509 -newkey rsa:2048 -noenc -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    make += " -addext basicConstraints=CA:FALSE"
    subprocess.run(["openssl", *make.split(), "-keyout", pem, "-out", pem], check=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    server.socket = tls.wrap_socket(server.socket, server_side=True)


def docker_config(host):
    login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    return json.dumps({"auths": {host: {"auth": login}}})


@contextmanager
def running(command, folder, host, port, **options):
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, **options) as server,
    ):

        def is_up():
            assert server.poll() is None, (folder / "log").read_text()[-3000:]
            with socket.socket() as line:
                return line.connect_ex((host, port)) == 0

        try:
            cluster.wait_for(is_up, f"{command[0]} to listen", 90)
            server.address = f"{host}:{port}"
            yield server
        finally:
            server.kill()


@contextmanager
def s3(folder, host="127.0.0.1"):
    """SeaweedFS, with one bucket."""
    login = {"accessKey": USER, "secretKey": PASSWORD}
    user = {"name": USER, "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(flags))
    command = [
        program("weed"),
        "server",
        "-s3",
        f"-dir={folder}",
        f"-ip={host}",
        f"-ip.bind={host}",
    ]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    command += [f"-s3.config={folder}/users.json", f"-s3.ip.bind={host}", "-s3.port.iceberg=0"]
    command += [f"-s3.localSocket={folder}/s3.sock", f"-filer.localSocket={folder}/filer.sock"]
    command += ["-master.telemetry=false", "-master.electionTimeout=1s", "-volume.max=100"]
    with running(command, folder, host, ports[0]) as server:
        client = server.client = boto3.Session(USER, PASSWORD, region_name="us-east-1").client(
            "s3", endpoint_url=f"http://{server.address}"
        )
        client.create_bucket(Bucket=BUCKET)
        # The first write waits for the server to make its volumes.
        client.put_object(Bucket=BUCKET, Key="first", Body=bytes(1 << 20))
        yield server


@contextmanager
def registry(folder, host="127.0.0.1", can_delete=True):
    """Debian's docker-registry, from the node's root filesystem. It asks for a password."""
    (port,) = free_ports(1)
    (folder / "htpasswd").write_text(_HTPASSWD)
    config = {
        "version": 0.1,
        "storage": {
            "filesystem": {"rootdirectory": f"{folder}/data"},
            "delete": {"enabled": can_delete},
        },
        "http": {"addr": f"{host}:{port}"},
        "auth": {"htpasswd": {"realm": "tests", "path": f"{folder}/htpasswd"}},
        "log": {"level": "error", "accesslog": {"disabled": True}},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    command = software.on_host("docker-registry")
    with running([*command, "serve", "config.yml"], folder, host, port) as server:
        yield server


@contextmanager
def nginx(folder, above, rules):
    """`rules` are for every request, and `above` is for the whole of HTTP."""
    (port,) = free_ports(1)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""
        user root; daemon off; master_process off; pid {folder}/pid;
        events {{}}
        http {{
            access_log off;
            {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
            {above}
            server {{ listen 127.0.0.1:{port}; location / {{ {rules} }} }}
        }}
    """)
    command = [program("nginx"), "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"]
    with running(command, folder, "127.0.0.1", port) as server:
        yield server


def pull_through_cache(folder, origin):
    """In front of a registry. It has a login of its own, and fetches each blob once."""
    login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    rules = f"""proxy_pass http://{origin}; proxy_set_header Authorization "Basic {login}";
        proxy_cache blobs; proxy_cache_valid 200 1h;
        proxy_cache_lock on; proxy_cache_lock_timeout 60s; proxy_cache_lock_age 60s;"""
    return nginx(folder, f"proxy_cache_path {folder}/cache keys_zone=blobs:1m;", rules)
