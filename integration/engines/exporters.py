"""The engines' modules that can export or multicast GPU memory, and what covers each of them."""

import re

# Python code that ends in a call which the guest watches.
_WATCHED = re.compile(
    r"import .*\b_symmetric_memory|_symmetric_memory import|\b_SymmetricMemory\b|ops\.symm_mem\."
    r"|(import|from) flashinfer\.comm|from flashinfer import comm"
    r"|\.cuMem(ExportTo|ImportFrom)ShareableHandle|\.cuMulticastCreate"
)
_LIBRARIES = r"(deep_ep|pplx_\w+|nixl\w*|mooncake|moonep|mscclpp|nvshmem|flashinfer\.moe_ep)\b"
# Libraries that export in native code, where the guest cannot see it.
_NATIVE = re.compile(
    rf"^ *(import|from) {_LIBRARIES}|import_module\(\s*f?.{_LIBRARIES}"
    r"|ncclMemAlloc\(|ncclCommWindowRegister\(",
    re.MULTILINE,
)
_HINTS = ("ymm", "comm", "Shareable", "Multicast", "_ep", "pplx", "nixl", "moon", "shmem", "ccl")

BY_WATCH = "the watched calls"
NOT_SERVING = "no code that a text server runs, or only a look at what is installed"
_COMMUNICATORS = "distributed/device_communicators"

# The keys are names from the adapter: a variable, an option, a library or an adjusted module.
ACCOUNTS = {
    "vllm": {
        "VLLM_ALLREDUCE_USE_SYMM_MEM": [f"{_COMMUNICATORS}/symm_mem"],
        "VLLM_ALLREDUCE_USE_FLASHINFER": [f"{_COMMUNICATORS}/flashinfer_all_reduce"],
        "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": [f"{_COMMUNICATORS}/flashinfer_pcie_ipc_*"],
        "VLLM_USE_NCCL_SYMM_MEM": [f"{_COMMUNICATORS}/pynccl*"],
        "VLLM_USE_DIRECT_DCP_A2A": ["v1/attention/ops/cp_common"],
        "VLLM_PP_TRANSPORT": ["distributed/pp_transport/copy_engine"],
        "vllm.distributed.device_communicators.custom_all_reduce": [
            f"{_COMMUNICATORS}/custom_all_reduce"
        ],
        "vllm.utils.vmm_driver": ["utils/vmm_driver"],
        "fuse_allreduce_rms": ["compilation/passes/fusion/allreduce_rms_fusion"],
        "fuse_gemm_comms": ["compilation/passes/fusion/collective_fusion"],
        "all2all_backend": [
            *(f"{_COMMUNICATORS}/{name}" for name in ("all2all", "mooncake_ep", "mnnvl_compat")),
            "model_executor/layers/fused_moe/prepare_finalize/*",
        ],
        "moe_backend": [
            "utils/flashinfer_moe_ep",
            "model_executor/layers/fused_moe/flashinfer_moe_ep",
            "models/deepseek_v4/nvidia/fi_moe",
            "third_party/deep_gemm/mega/*",
            "third_party/deep_gemm/mega_moe/*",
            "third_party/deep_gemm/utils/mlopart",
        ],
        "communicator": ["distributed/eplb/eplb_communicator"],
        "kv_transfer_config": ["distributed/kv_transfer/*", "v1/kv_offload/*"],
        "ec_transfer_config": ["distributed/ec_transfer/*"],
        "load_format": ["model_executor/model_loader/weight_cache/*"],
        "model_share_config": ["preload/weight_seed/*"],
        "object_key_prefix": ["*aux_output_connector/object_store"],
        BY_WATCH: [
            "models/*",
            "distributed/engram_pool/memory",
            "distributed/parallel_state",
            "model_executor/kernels/linear/cute_dsl/gemm_rs_ar",
            "v1/attention/ops/dcp_shardq/context",
        ],
        # The second belongs to the daemon of `vllm preload`.
        NOT_SERVING: ["utils/import_utils", "preload/artifact_store"],
    },
    "sglang": {
        "SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2": [f"srt/{_COMMUNICATORS}/custom_all_reduce_v2"],
        "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE": [f"srt/{_COMMUNICATORS}/pcie_ipc_ar"],
        "sglang.srt.distributed.device_communicators.triton_symm_mem_ag": [
            f"srt/{_COMMUNICATORS}/triton_symm_mem_ag"
        ],
        "enable_symm_mem": [f"srt/{_COMMUNICATORS}/pynccl*"],
        "enable_torch_symm_mem": [f"srt/{_COMMUNICATORS}/torch_symm_mem"],
        "enable_mscclpp": [f"srt/{_COMMUNICATORS}/pymscclpp"],
        "flashinfer_allreduce_fusion_backend": [
            "srt/layers/flashinfer_comm_fusion",
            "srt/layers/flashinfer_mnnvl_cutedsl",
        ],
        "dcp_comm_backend": ["srt/layers/dcp/comm"],
        "moe_a2a_backend": [
            "srt/arg_groups/moe_hook",
            "srt/layers/moe/token_dispatcher/*",
            "srt/layers/moe/flashinfer_megamoe*",
        ],
        "elastic_ep_backend": ["srt/elastic_ep/*", "srt/distributed/parallel_state"],
        "disaggregation_mode": [
            "srt/disaggregation/*",
            f"srt/{_COMMUNICATORS}/tent_transfer_engine",
        ],
        "hicache_storage_backend": [
            "srt/mem_cache/storage/mooncake_store/*",
            "srt/mem_cache/storage/nixl/*",
            "srt/mem_cache/pool_host/common",
        ],
        "enable_unified_cache_external_linker": ["srt/mem_cache/storage/supernode/*"],
        "mm_feature_transport": ["srt/multimodal/transport/cuda_vmm"],
        "weight_cache_mode": ["srt/weight_cache/*"],
        "mooncake.engram": ["srt/mem_cache/storage/mooncake_engram"],
        "mooncake.engine": [
            f"srt/{_COMMUNICATORS}/mooncake_transfer_engine",
            "srt/model_executor/model_runner",
            "srt/model_executor/model_runner_components/remote_instance_weight_transporter",
        ],
        BY_WATCH: [
            "srt/models/*",
            "kernels/ops/*",
            *(
                f"srt/{_COMMUNICATORS}/{name}"
                for name in ("multicast_all_gather", "symm_workspace", "vmm_utils", "vocab_gather")
            ),
            "srt/layers/attention/dsa/dsa_dcp_sharded",
            "srt/layers/attention/qsa/mqa",
            "srt/layers/attn_tp_push_comm",
            "srt/layers/communication/*",
            "srt/layers/engram",
            "srt/layers/k3_ar_fusion",
            "srt/layers/layernorm_sp",
            "srt/layers/muse_spark/*",
            "srt/mem_cache/page_interleave_pool",
            "srt/speculative/sharded_verify",
            "srt/utils/cuda_vmm_utils",
        ],
        NOT_SERVING: ["jit_kernel/benchmark/*", "multimodal_gen/*"],
    },
}


def find(folder):
    """Each module that can export, and whether the guest's watch would see all that it does."""
    found = {}
    for file in folder.rglob("*.py"):
        text = file.read_text()
        if not any(hint in text for hint in _HINTS):
            continue
        by_ctypes = "libcuda" in text and re.search("cuMem.*ShareableHandle|cuMulticast", text)
        is_native = by_ctypes or _NATIVE.search(text)
        if is_native or _WATCHED.search(text):
            found[str(file.relative_to(folder).with_suffix(""))] = not is_native
    return found
