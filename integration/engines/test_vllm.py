"""An unchanged `vllm serve`, on the CPU."""

from integration import cluster, expect, model
from integration.node import engines, images, paths

ARGUMENTS = "--max-model-len=256 --enforce-eager --dtype=float32 --served-model-name=llm"


def test_vllm_is_adapted_restored_and_answers_as_its_donor_does(namespace):
    images.model()
    cluster.ensure_image(engines.VLLM, engines.vllm_image())
    pod = cluster.template(
        "",
        image=engines.VLLM,
        command=["vllm", "serve", "/model", *ARGUMENTS.split()],
        env={"VLLM_CPU_KVCACHE_SPACE": "1", "HF_HUB_DISABLE_XET": "0", "VLLM_NO_USAGE_STATS": "1"},
        volumes=[
            ("/model", cluster.host_path(f"{paths.INSIDE_SOFTWARE}/model")),
            ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
        ],
    )
    donor = namespace.start(pod)
    message = donor.event(*expect.CAPTURE_ENDED, timeout=300)["message"]
    expect.captured(donor)

    replica = expect.restored(namespace.start(pod))

    assert "For vLLM 0.32.0, warmpod set VLLM_WORKER_MULTIPROC_METHOD=spawn, and had it" in message
    assert "Paris" in (text := model.complete(replica))
    assert text == model.complete(donor)
    assert "to discard tags {'kv_cache'}" in donor.logs()
    assert "to wake up tags ['kv_cache']" in replica.logs()
    routes = replica.get("/openapi.json")["paths"]
    assert "/v1/completions" in routes
    assert not {"/sleep", "/wake_up", "/collective_rpc"} & routes.keys()
