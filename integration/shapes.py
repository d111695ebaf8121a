"""Pods that are shaped like those of public charts, around a server that only waits to load."""

from contextlib import contextmanager

from integration import cluster
from integration.node import paths

EMPTY, IN_RAM = {"emptyDir": {}}, {"emptyDir": {"medium": "Memory"}}
CONFINED = {
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def probe(period=10, delay=0, failures=60, port=cluster.PORT):
    times = {"periodSeconds": period, "initialDelaySeconds": delay, "failureThreshold": failures}
    return {"httpGet": {"path": "/health", "port": port}, **times}


def hook(script):
    return {"postStart": {"exec": {"command": ["/bin/sh", "-c", script]}}}


def engine(*arguments, load=0, models=EMPTY, env=(), volumes=(), **more):
    """It has a declared port, and no probe but those that are given."""
    more = {"readinessProbe": None, "ports": [{"containerPort": cluster.PORT}], **more}
    env = {"LOAD": str(load), "MODELS": "/models", **dict(env)}
    volumes = [("/models", models), *volumes]
    return cluster.template("engine", *arguments, env=env, volumes=volumes, **more)


def with_container(template, group, name, program, *arguments, **fields):
    """Another container with the first one's image, variables and volumes."""
    main = template["spec"]["containers"][0]
    kept = ("image", "imagePullPolicy", "env", "volumeMounts", "securityContext")
    command = ["python3", "-uB", f"/app/{program}.py", *arguments]
    added = {**{key: main[key] for key in kept if key in main}, "name": name, "command": command}
    template["spec"].setdefault(group, []).append(added | fields)
    return template


def behind_relay(group="containers", load=0, annotations=cluster.AUTO, **fields):
    ports = [{"containerPort": 8200}]
    template = engine(load=load, env={"PORT": "8200"}, ports=ports, annotations=annotations)
    return with_container(template, group, "relay", "relay", readinessProbe=probe(1), **fields)


def charts(load, annotations, folder):
    """By name. The pods of one shape share a directory below `folder` on the node."""

    def shape(name="", seconds=load, **more):
        cache = {"hostPath": {"path": f"{folder}/{name}", "type": "DirectoryOrCreate"}}
        return engine(
            load=seconds, models=cache if name else EMPTY, annotations=annotations, **more
        )

    def downloading(template):
        return with_container(template, "initContainers", "download", "engine", "download")

    shell, shm = ["/bin/sh", "-c", "python3 -uB /app/engine.py"], [("/dev/shm", IN_RAM)]
    stack = shape(
        "startup-delay",
        env={"POD_IP": cluster.field("status.podIP")},
        volumes=shm,
        startupProbe=probe(10, 15),
        livenessProbe=probe(10, 15, 3),
        readinessProbe=probe(5, 15),
    )
    other_port = {"command": ["python3", "-m", "http.server", "30090"]}
    return {
        "host-ipc": shape("host-ipc", pod={"hostIPC": True}, livenessProbe=probe(10, 30, 3)),
        "init-download": downloading(
            shape(
                volumes=[*shm, ("/tmp", EMPTY)],
                securityContext=CONFINED,
                startupProbe=probe(10),
                livenessProbe=probe(10),
                readinessProbe=probe(1),
            )
        ),
        "long-delay": shape(
            "long-delay",
            command=shell,
            volumes=shm,
            livenessProbe=probe(10, 60, 3),
            readinessProbe=probe(5, 60),
        ),
        "no-probe": shape("no-probe", command=shell),
        "post-start": shape(
            seconds=1,
            lifecycle=hook(f"[ -e /models/pulled ] || {{ sleep {load - 1}; : >/models/pulled; }}"),
            livenessProbe=probe(10, 60, 6),
            readinessProbe=probe(5, 30),
        ),
        "probe-on-sidecar": downloading(behind_relay(load=load, annotations=annotations)),
        "quick-probe": shape(
            volumes=shm, startupProbe=probe(2), readinessProbe=probe(10), livenessProbe=probe(30)
        ),
        "startup-delay": with_container(stack, "containers", "sidecar", "", **other_port),
    }


@contextmanager
def probe_policy(namespace):
    """The chart's admission policy, as helm renders it for this cluster."""
    helm = f"{paths.INSIDE_SOFTWARE}/helm/bin/helm"
    chart = f"{paths.INSIDE_REPO}/configs/chart"
    flags = (
        "--dry-run=server",
        "--set=image.repository=none,kubectlPlugin=false",
        "--show-only=templates/startup-probes.yaml",
    )
    policy = cluster.run(helm, "template", "warmpod", chart, *flags).stdout

    def is_in_force():
        return admitted(namespace, engine(startupProbe=probe(10)))["periodSeconds"] == 1

    cluster.kubectl("apply", "-f", "-", stdin=policy)
    try:
        cluster.wait_for(is_in_force, "the policy")
        yield
    finally:
        cluster.kubectl("delete", "-f", "-", stdin=policy)
        cluster.wait_for(lambda: not is_in_force(), "the policy to go")


def admitted(namespace, template):
    """The startup probe that the API server would give such a pod."""
    pod = {**template, "metadata": {**template["metadata"], "name": "trial"}}
    made = cluster.api(f"namespaces/{namespace.name}/pods?dryRun=All", pod)
    return made["spec"]["containers"][0]["startupProbe"]
