"""Drive the running node from the host: for the tests, the demo and the benchmarks."""

import http.client
import json
import os
import signal
import socket
import ssl
import subprocess
import time
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

import tomlkit
import yaml

from integration.node import images, paths, pki
from integration.node.enter import read_record
from integration.node.lifecycle import NODE_EXEC, PATIENCE, load_image
from warmpod.lifecycle import roster
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import syscalls

WORKLOADS = f"{paths.INSIDE_REPO}/integration/workloads"
PORT = 8000
CONFIGS = {"kubelet": "/etc/kubernetes/kubelet.yaml", "warmpod": "/etc/warmpod/config.toml"}
_SYNTAX = {"kubelet": (yaml.safe_load, yaml.safe_dump), "warmpod": (tomlkit.parse, tomlkit.dumps)}
AUTO = {"warmpod.io/snapshot": "auto"}


def run(*command, stdin=None, check=True, env=None):
    done = subprocess.run(
        [NODE_EXEC, *map(str, command)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
        env=env,
    )
    if check and done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done


def kubectl(*arguments, stdin=None):
    return run("kubectl", *arguments, stdin=stdin).stdout


def warmpod_json(*arguments):
    return json.loads(run("warmpod", *arguments, "--json").stdout)


def ensure_image(tag, archive):
    if tag not in run("ctr", "-n", "k8s.io", "images", "ls", "-q").stdout.split():
        load_image(archive)


def path(inside):
    """A file of the node, as the host can reach it."""
    return Path(f"/proc/{read_record()['pid']}/root{inside}")


def in_network():
    return syscalls.inside("net", f"/proc/{read_record()['pid']}/ns/net")


def connect(address, port, timeout=10):
    with in_network():
        return socket.create_connection((address, port), timeout)


def get(address, url, port=PORT, timeout=40 * PATIENCE, headers=None, document=None):
    client = http.client.HTTPConnection(address, port)
    client.sock = connect(address, port, timeout)
    with closing(client):
        if document is None:
            client.request("GET", url, headers=headers or {})
        else:
            client.request("POST", url, json.dumps(document), {"Content-Type": "application/json"})
        reply = client.getresponse()
        body = reply.read()
    if reply.status != 200:
        raise RuntimeError(f"{url} gave {reply.status}: {body.decode()}")
    return json.loads(body) if "json" in reply.headers.get("Content-Type", "") else body.decode()


@contextmanager
def _api_reply(url, document=None, method=None):
    keys = path(pki.FOLDER)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(keys / "ca.crt")
    context.load_cert_chain(keys / "admin.crt", keys / "admin.key")
    client = http.client.HTTPConnection("node")
    client.sock = context.wrap_socket(connect(pki.ADDRESS, 6443, 60), server_hostname="node")
    with closing(client):
        usual, body = ("POST", json.dumps(document)) if document else ("GET", None)
        url = url if url.startswith("/") else f"/api/v1/{url}"
        client.request(method or usual, url, body, {"Content-Type": "application/json"})
        yield client.getresponse()


def api(url, document=None, method=None):
    """Call the API server. Starting kubectl for each poll would take the pods' CPU."""
    with _api_reply(url, document, method) as reply:
        return json.load(reply)


def wait_for(condition, what, timeout=40, pause=0.1):
    deadline = time.monotonic() + timeout * PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(pause)
    return result


def evict(folder):
    """Drop its files from the page cache. `folder` is a path on the host."""
    for file in Path(folder).iterdir():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def service_pid(name):
    return int(path(f"/run/services/{name}.pid").read_text())


def matching(*arguments):
    """What pgrep prints. It exits with 1 if nothing matches, and with more if it fails."""
    done = run("pgrep", *arguments, check=False)
    assert done.returncode in (0, 1) and not done.stderr, done.stderr
    return done.stdout.splitlines()


def workers(container_id, *commands):
    """Their pids. With "*" for the id, those of every container."""
    folders = path("/run/warmpod/containers").glob(container_id)
    return [pid for folder in folders for pid in roster.pids(StateDir(str(folder)), commands)]


def shim_pid(command, container_id):
    (pid,) = wait_for(lambda: workers(container_id, command), f"a {command} worker", pause=0.02)
    return pid


def resident():
    """The pid of the resident worker, once it takes requests. Otherwise 0."""
    found = matching("-P", service_pid("warmpod"), "-f", "[s]him resident")
    ignored = path(f"/proc/{found[0]}/status").read_text() if len(found) == 1 else "SigIgn: 0"
    is_ready = int(ignored.partition("SigIgn:")[2].split()[0], 16) >> (signal.SIGCHLD - 1) & 1
    return int(found[0]) if is_ready else 0


def restart_resident():
    run("kill", "-9", before := wait_for(resident, "the resident worker"))
    wait_for(lambda: resident() not in (0, before), "a new resident worker")


@contextmanager
def relayed():
    """The proxy gets its socket as it does from systemd, so calls pass through its relay."""
    path("/run/services/warmpod.activated").touch()
    restart("warmpod")
    wait_for(resident, "the resident worker")
    assert path("/run/warmpod/grpc.sock").exists()
    try:
        yield
    finally:
        path("/run/services/warmpod.activated").unlink()
        restart("warmpod")


def proxy_listens():
    with socket.socket(socket.AF_UNIX) as line:
        return line.connect_ex(str(path("/run/warmpod/cri.sock"))) == 0


def restart(name, how=signal.SIGTERM):
    """The node's init starts it again."""
    before = service_pid(name)
    run("kill", f"-{int(how)}", before)
    wait_for(lambda: service_pid(name) != before, f"{name} to start again")
    if name == "warmpod":
        wait_for(proxy_listens, "the proxy to listen")


def wait_until_kubelet_reconnects(pod):
    """Its gRPC client backs off after a refused connection, and fails its calls meanwhile."""
    command = ["kubectl", "-n", pod.namespace, "exec", pod.name, "--", "true"]
    wait_for(lambda: not run(*command, check=False).returncode, "the kubelet to reconnect", 10)


@contextmanager
def stopped(service):
    run("kill", "-STOP", pid := service_pid(service))
    try:
        yield
    finally:
        run("kill", "-CONT", pid)


@contextmanager
def runc_after(commands):
    """The real runc, with these shell commands before each of its calls."""
    script = path("/usr/local/bin/runc")
    script.write_text(f'#!/bin/sh\n{commands}\nexec /usr/sbin/runc "$@"\n')
    script.chmod(0o755)
    try:
        yield
    finally:
        script.unlink()


@contextmanager
def delayed(verb, seconds):
    """One of runc's commands begins late. Yields a file that appears meanwhile."""
    try:
        with runc_after(f'case " $* " in *" {verb} "*) touch /run/delayed; sleep {seconds};; esac'):
            yield path("/run/delayed")
    finally:
        path("/run/delayed").unlink(missing_ok=True)


@contextmanager
def configured(service, **settings):
    """The service runs with these settings. A dict sets keys of the table of that name."""
    config, (load, dump) = path(CONFIGS[service]), _SYNTAX[service]
    changed = load(usual := config.read_text())
    for name, value in settings.items():
        changed[name] = {**changed.get(name, {}), **value} if isinstance(value, dict) else value
    config.write_text(dump(changed))
    restart(service)
    try:
        yield
    finally:
        config.write_text(usual)
        restart(service)


def with_store(**keys):
    """warmpod with these keys under [store], and a cluster key."""
    if not path("/etc/warmpod/cluster.key").exists():
        run("warmpod", "key", "new")
    return configured("warmpod", store=keys)


class Pod:
    def __init__(self, namespace, name, uid=""):
        """`uid` tells its events from those of other pods of that name."""
        self.namespace, self.name, self.uid = namespace, name, uid

    def __str__(self):
        return f"{self.namespace}/{self.name}"

    def kubectl(self, *arguments):
        return kubectl("-n", self.namespace, *arguments)

    def read(self):
        found = api(f"namespaces/{self.namespace}/pods/{self.name}")
        # A static pod has no mirror at first.
        return found if found["kind"] == "Pod" else {"status": {}}

    @property
    def addresses(self):
        found = wait_for(lambda: self.read()["status"].get("podIPs"), f"an address for {self}")
        return [entry["ip"] for entry in found]

    def container(self, name=None):
        statuses = self.read()["status"].get("containerStatuses", [])
        return next((status for status in statuses if name in (None, status["name"])), {})

    @property
    def container_id(self):
        found = wait_for(lambda: self.container().get("containerID"), f"a container in {self}")
        return found.partition("://")[2]

    @property
    def restarts(self):
        return self.container()["restartCount"]

    @property
    def age(self):
        """Seconds since its container's startedAt."""
        running = wait_for(
            lambda: self.container().get("state", {}).get("running"), f"{self} to run"
        )
        started = datetime.strptime(running["startedAt"], "%Y-%m-%dT%H:%M:%S%z")
        return time.time() - started.timestamp()

    def ready(self, restarts=0, timeout=40):
        def is_ready():
            statuses = self.read()["status"].get("containerStatuses")
            return (
                statuses
                and all(status["ready"] for status in statuses)
                and sum(status["restartCount"] for status in statuses) >= restarts
            )

        wait_for(is_ready, lambda: f"{self} to be ready\n{self.story()}", timeout)
        return self

    def watch_until_ready(self):
        """For timing. Polling would add its own delay."""
        url = f"namespaces/{self.namespace}/pods?watch=1&fieldSelector=metadata.name={self.name}"
        with _api_reply(url) as changes:
            for line in changes:
                conditions = json.loads(line)["object"]["status"].get("conditions", [])
                if any((c["type"], c["status"]) == ("Ready", "True") for c in conditions):
                    return self
        raise TimeoutError(f"{self} did not get ready")

    def events(self, source="warmpod"):
        selector = f"fieldSelector=involvedObject.name={self.name}"
        selector += f",involvedObject.uid={self.uid}" * bool(self.uid)
        items = api(f"namespaces/{self.namespace}/events?{selector}")
        found = [e for e in items["items"] if source in (None, e["source"].get("component"))]
        return sorted(found, key=lambda event: event["metadata"]["name"])

    def event(self, *reasons, nth=0, timeout=40):
        """The first of warmpod's events that has one of these reasons."""

        def found():
            return [event for event in self.events() if event["reason"] in reasons][nth:]

        return wait_for(found, lambda: f"{reasons} on {self}\n{self.story()}", timeout)[0]

    def story(self):
        logs = run("kubectl", "-n", self.namespace, "logs", self.name, "--tail=30", check=False)
        events = (f"{event['reason']}: {event['message']}" for event in self.events(None))
        return "\n".join([*events, logs.stdout, logs.stderr])

    def get(self, url, **options):
        return get(self.addresses[0], url, **options)

    def execute(self, *command):
        return self.kubectl("exec", self.name, "--", *command)

    def logs(self):
        return self.kubectl("logs", self.name)

    def delete(self):
        self.kubectl("delete", "pod", self.name)


class Namespace:
    def __init__(self, name=None):
        self.name = name or f"test-{os.urandom(4).hex()}"
        self._count = 0
        api("namespaces", {"metadata": {"name": self.name}})
        # The controller manager would make it too, but not at once.
        made = api(f"namespaces/{self.name}/serviceaccounts", {"metadata": {"name": "default"}})
        assert made["kind"] == "ServiceAccount" or made["reason"] == "AlreadyExists", made

    def apply(self, *objects):
        document = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        flags = "--server-side", "--validate=false", "-f", "-"
        kubectl("-n", self.name, "apply", *flags, stdin=document)

    def start(self, template):
        return self.start_many(template, 1)[0]

    def create(self, template):
        """With one call to the API server, and no kubectl."""
        metadata = {**template["metadata"], "generateName": "pod-"}
        made = api(f"namespaces/{self.name}/pods", {**template, "metadata": metadata})
        return Pod(self.name, made["metadata"]["name"])

    def start_many(self, template, count):
        return self.start_all([template] * count)

    def next_names(self, count):
        return [f"pod-{self._count + number}" for number in range(count)]

    def start_all(self, templates):
        names = self.next_names(len(templates))
        self._count += len(templates)
        named = (
            {**template, "metadata": {**template["metadata"], "name": name}}
            for template, name in zip(templates, names, strict=True)
        )
        self.apply(*({"apiVersion": "v1", "kind": "Pod", **pod} for pod in named))
        return [Pod(self.name, name) for name in names]

    def deploy(self, name, template, replicas=1):
        labels = {"app": name}
        labelled = {**template, "metadata": {**template["metadata"], "labels": labels}}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": labelled}
        about = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}}
        self.apply({**about, "spec": spec})

    def new_pod(self, deployment, *known):
        """A pod of the Deployment other than the known ones."""

        def others():
            pods = api(f"namespaces/{self.name}/pods?labelSelector=app={deployment}")["items"]
            return {pod["metadata"]["name"] for pod in pods} - {pod.name for pod in known}

        return Pod(self.name, min(wait_for(others, f"a pod of {deployment}", pause=0.05)))

    def snapshots(self):
        return warmpod_json("ls", "--namespace", self.name)

    def delete(self):
        for group, kind in (("apps", "deployments"), ("apps", "statefulsets"), ("batch", "jobs")):
            api(f"/apis/{group}/v1/namespaces/{self.name}/{kind}", method="DELETE")
        api(f"namespaces/{self.name}/pods", method="DELETE")
        run("warmpod", "rm", "--namespace", self.name)


def template(program, *arguments, annotations=AUTO, env=(), volumes=(), pod=None, **container):
    """A pod that runs one of integration/workloads.

    `volumes` are pairs of a mount (or its path) and a source. `env` maps names to values or to
    a valueFrom.
    """
    volumes = [({"mountPath": "/app", "readOnly": True}, host_path(WORKLOADS)), *volumes]
    mounts = [{"mountPath": mount} if isinstance(mount, str) else mount for mount, _ in volumes]
    main = {
        "name": "main",
        "image": images.PYTHON,
        "imagePullPolicy": "Never",
        "command": ["python3", "-uB", f"/app/{program}.py", *arguments],
        "env": [
            {"name": name, "value" if isinstance(value, str) else "valueFrom": value}
            for name, value in dict(env).items()
        ],
        "volumeMounts": [{"name": f"v{index}", **mount} for index, mount in enumerate(mounts)],
        "readinessProbe": {"httpGet": {"path": "/health", "port": PORT}, "periodSeconds": 1},
        **container,
    }
    spec = {
        "terminationGracePeriodSeconds": 1,
        "dnsPolicy": "Default",
        "containers": [{name: value for name, value in main.items() if value is not None}],
        "volumes": [{"name": f"v{index}", **source} for index, (_, source) in enumerate(volumes)],
        **(pod or {}),
    }
    return {"metadata": {"annotations": dict(annotations)}, "spec": spec}


def host_path(inside):
    return {"hostPath": {"path": inside}}


def field(name):
    return {"fieldRef": {"fieldPath": name}}
