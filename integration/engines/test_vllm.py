"""vLLM, on the CPU."""

from integration import cluster, expect, gpus, model, sleeping
from integration.node import engines, images, paths

ARGUMENTS = "serve /model --max-model-len=256 --enforce-eager --dtype=float32 --served-model-name=m"


def template(*program, volumes=(), **more):
    images.model()
    cluster.ensure_image(engines.VLLM, engines.vllm_image())
    return cluster.template(
        "",
        image=engines.VLLM,
        command=[*program, *ARGUMENTS.split()],
        env={"VLLM_CPU_KVCACHE_SPACE": "1", "HF_HUB_DISABLE_XET": "0", "VLLM_NO_USAGE_STATS": "1"},
        volumes=[
            ("/model", cluster.host_path(f"{paths.INSIDE_SOFTWARE}/model")),
            ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
            *volumes,
        ],
        **more,
    )


def cloned(namespace, *program, **more):
    """The donor, the replica, and the message of the capture."""
    pod = template(*program, **more)
    donor = namespace.start(pod)
    message = donor.event(*expect.CAPTURE_ENDED, timeout=300)["message"]
    expect.captured(donor)
    replica = expect.restored(namespace.start(pod))
    assert "must repeat 2 fields of its answer to the test prompt for vLLM 0.32.0." in message
    assert "It gave the source pod's answer" in replica.event("SnapshotRestored")["message"]
    assert "Paris" in (text := model.complete(replica))
    assert text == model.complete(donor)
    return donor, replica, message


def test_unchanged_vllm_serve_is_recognised_and_restored(namespace):
    _, _, message = cloned(namespace, "vllm")

    assert "For vLLM 0.32.0, warmpod set VLLM_WORKER_MULTIPROC_METHOD=spawn." in message


def test_changed_weight_is_caught_with_no_annotation(namespace, shared):
    inside, folder = shared
    program = ("python3", "-B", "/app/vllm_as_on_a_gpu.py")
    annotations = {**cluster.AUTO, "warmpod.io/ignore-paths": "/faults"}
    more = {"annotations": annotations, "volumes": [("/faults", cluster.host_path(inside))]}
    pod = template(*program, **more)
    donor = namespace.start(pod)
    donor.event(*expect.CAPTURE_ENDED, timeout=300)
    expect.captured(donor)
    (folder / "change-a-weight").touch()

    said = namespace.start(pod).event(*expect.STARTED)["message"]

    # Its tokens are the same.
    assert "AnswerDiffers" in said and "logprobs[" in said and "tokens" not in said


def test_kv_cache_is_released_and_brought_back_without_an_admin_route(namespace, driver_faults):
    gpus.give_next([0])
    program = ("python3", "-B", "/app/vllm_as_on_a_gpu.py")
    annotations = sleeping.annotations("1h", "disk", "auto")

    donor, replica, message = cloned(
        namespace, *program, resources={"limits": {"nvidia.com/gpu": 1}}, annotations=annotations
    )

    assert "NCCL_RAS_ENABLE=0" in message
    assert "--enable-cumem-allocator, and had it release its KV cache" in message
    assert "worker: discard ('kv_cache',)" in donor.logs()
    assert "worker: checkpoint_restore" in replica.logs()
    assert "to wake up tags ['kv_cache']" in replica.logs()
    routes = replica.get("/openapi.json")["paths"]
    assert "/v1/completions" in routes
    assert not {"/sleep", "/wake_up", "/collective_rpc"} & routes.keys()
    sleeping.put_to_sleep(replica)
    assert "worker: discard ('kv_cache',)" in replica.logs()
    assert model.complete(replica) == model.complete(donor)
    assert replica.logs().count("to wake up tags ['kv_cache']") == 2
