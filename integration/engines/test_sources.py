"""Each name that an adapter uses, held against the engine's published source."""

import ast
import re
import sys
from fnmatch import fnmatch
from pathlib import Path
from unittest import mock

import pytest

from integration.engines import exporters
from integration.node import engines

# Guest modules import each other by the names that they have in a container.
with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "warmpod/guest"), *sys.path]):
    from warmpod_engines import ADAPTERS, _version
    from warmpod_sharing import WATCHED

VERSIONS = {
    "vllm": ["0.31.0", "0.33.0", "0.35.0", "0.36.0"],
    "sglang": ["0.5.10", "0.5.17", "1.0.1"],
}
# Module, name, and the arguments that the adapter passes, in order. Any others must have defaults.
CALLS = {
    "vllm": [
        ("engine.arg_utils", "create_engine_config", []),
        ("platforms.interface", "is_sleep_mode_available", []),
        ("platforms.interface", "is_cumem_allocator_available", []),
        ("v1.engine.async_llm", "is_sleeping", []),
        ("v1.engine.async_llm", "pause_generation", ["mode=", "clear_cache="]),
        ("v1.engine.async_llm", "release_kv_cache_memory", []),
        ("v1.engine.async_llm", "collective_rpc", ["method"]),
        ("v1.engine.async_llm", "wake_up", ["tags"]),
        ("v1.engine.async_llm", "get_supported_tasks", []),
        (
            "v1.engine.async_llm",
            "generate",
            ["prompt", "sampling_params", "request_id", "data_parallel_rank="],
        ),
        ("v1.engine.async_llm", "encode", ["prompt", "pooling_params", "request_id"]),
        ("v1.engine.async_llm", "tokenizer", []),
        ("v1.engine.output_processor", "has_unfinished_requests", []),
        ("v1.worker.gpu_worker", "checkpoint_prepare", []),
        ("v1.worker.gpu_worker", "checkpoint_restore", []),
    ],
    "sglang": [
        ("srt.server_args", "prepare_server_args", ["argv"]),
        ("srt.server_args", "from_cli_args", ["cls", "args"]),
        ("srt.managers.tokenizer_manager", "pause_generation", ["obj"]),
        ("srt.managers.tokenizer_manager", "continue_generation", ["obj"]),
        ("srt.managers.tokenizer_*", "release_memory_occupation", ["obj", "request"]),
        ("srt.managers.tokenizer_*", "resume_memory_occupation", ["obj", "request"]),
        ("srt.managers.tokenizer_manager", "generate_request", ["obj", "request"]),
        ("srt.managers.tokenizer_*", "flush_cache", ["timeout_s"]),
    ],
}
TEXTS = {
    "vllm": [
        ("engine.arg_utils", "    enable_sleep_mode: bool"),
        ("engine.arg_utils", "    kv_transfer_config: "),
        ("engine.arg_utils", "    enable_expert_parallel: bool"),
        ("engine.arg_utils", "    all2all_backend: "),
        ("engine.arg_utils", "    compilation_config: CompilationConfig"),
        ("engine.arg_utils", "import vllm.envs"),
        ("config.compilation", "    pass_config: PassConfig"),
        ("engine.arg_utils", "    enable_cumem_allocator: bool"),
        ("config.model", "    max_logprobs: int"),
        ("config.model", "def is_encoder_decoder("),
        ("config.parallel", "def local_engines_only("),
        ("config.parallel", "    data_parallel_size_local: int"),
        ("sampling_params", "    skip_reading_prefix_cache: "),
        ("pooling_params", "    skip_reading_prefix_cache: "),
        ("v1.engine.async_llm", "self.output_handler = "),
        ("v1.engine.core", "class EngineCore:"),
        ("v1.worker.gpu_worker", "not self.vllm_config.model_config.enable_cumem_allocator"),
        ("config.parallel", "    eplb_config: "),
        *(("config.vllm", f"    {part}_config: ") for part in ("parallel", "kernel", "load")),
        ("config.vllm", "    additional_config: "),
        ("envs", "\nenvironment_variables: dict"),
        ("v1.worker.worker_base", "class WorkerBase"),
        ("v1.worker.worker_base", "self.vllm_config = vllm_config"),
        ("v1.worker.gpu_worker", "class Worker(WorkerBase)"),
        ("envs", '"VLLM_WORKER_MULTIPROC_METHOD"'),
        ("v1.engine.async_llm", "class AsyncLLM("),
        ("v1.engine.async_llm", "await self.add_request("),
        ("v1.engine.async_llm", "self.model_config = "),
        ("v1.engine.core", 'discard(("kv_cache",))'),
        ("v1.engine.core_client", "self.client_index = "),
    ],
    "sglang": [
        ("launch_server", "prepare_server_args(sys.argv[1:])"),
        ("cli.serve", "prepare_server_args("),
        ("srt.**.*", "    enable_memory_saver: "),
        ("srt.constants", '= "kv_cache"'),
        ("srt.managers.io_struct", "class ReleaseMemoryOccupationReqInput("),
        ("srt.managers.io_struct", "class ResumeMemoryOccupationReqInput("),
        ("srt.managers.io_struct", "class PauseGenerationReqInput("),
        ("srt.managers.io_struct", "class ContinueGenerationReqInput("),
        ("srt.managers.io_struct", 'mode: Literal["abort", "retract", "in_place"] = "abort"'),
        ("srt.managers.scheduler", "class Scheduler("),
        ("srt.managers.scheduler", "self.server_args = server_args"),
        ("srt.managers.tokenizer_manager", "self.server_args = server_args"),
        ("srt.server_args", "ServerArgs.from_cli_args(raw_args)"),
        ("srt.server_args", "    @classmethod\n    def from_cli_args("),
        ("srt.**.*", "    enforce_disable_flashinfer_allreduce_fusion: "),
        # It leaves these alone, unless an option that the recipe knows is given.
        ("srt.entrypoints.engine", '"NCCL_CUMEM_ENABLE" not in os.environ or'),
        ("srt.entrypoints.engine", '"NCCL_NVLS_ENABLE" not in os.environ'),
        ("srt.managers.tokenizer_manager", "class TokenizerManager("),
        ("srt.managers.tokenizer_manager", "self.rid_to_state"),
        *(
            ("srt.managers.tokenizer_manager", f"self.{name} = ")
            for name in ("is_pause", "is_generation", "event_loop", "tokenizer")
        ),
        ("srt.managers.tokenizer_manager", '"output_top_logprobs"'),
        *(
            ("srt.managers.io_struct", f"    {name}: ")
            for name in ("extra_key", "routed_dp_rank", "log_metrics", "top_logprobs_num")
        ),
        ("srt.**.*", "    speculative_algorithm: "),
    ],
}
# What a recipe names and only some versions have. Every version has all else that it names.
ONLY_IN = {
    "VLLM_PP_TRANSPORT": ["0.35.0", "0.36.0"],
    "model_share_config": ["0.36.0"],
    "object_key_prefix": ["0.36.0"],
    "fuse_gemm_comms": ["0.31.0"],
    "monokernel": ["0.33.0", "0.35.0", "0.36.0"],
    "decode_backend": ["0.33.0", "0.35.0", "0.36.0"],
    "SGLANG_USE_JIT_ALL_REDUCE": ["0.5.10"],
    "SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2": ["0.5.17", "1.0.1"],
    "SGLANG_ENABLE_DCP_PUSH_COMBINE": ["1.0.1"],
    "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE": ["1.0.1"],
    "attn_dp_size": ["1.0.1"],
    "enable_unified_cache_external_linker": ["1.0.1"],
    "enable_flashinfer_allreduce_fusion": ["0.5.10", "0.5.17"],
    "flashinfer_allreduce_fusion_backend": ["0.5.17", "1.0.1"],
    "mm_feature_transport": ["0.5.17", "1.0.1"],
    "weight_cache_mode": ["0.5.17", "1.0.1"],
    "dwdp_size": ["0.5.17", "1.0.1"],
    "dcp_size": ["0.5.17", "1.0.1"],
    "dcp_comm_backend": ["0.5.17", "1.0.1"],
}
SETTINGS = {"vllm": ["config.*"], "sglang": ["srt.server_args", "srt.arg_groups.fields.*"]}
VARIABLES = {
    "vllm": ["envs"],
    "sglang": ["srt.environ", "srt.distributed.device_communicators.custom_all_reduce"],
}
each_version = pytest.mark.parametrize(
    ("package", "version"), [(name, each) for name in VERSIONS for each in VERSIONS[name]]
)


def texts(folder, module):
    return [file.read_text() for file in folder.glob(f"{module.replace('.', '/')}.py")]


def accepts(function, passed):
    arguments = function.args
    names = [a.arg for a in arguments.args if a.arg != "self"]
    keywords = [f"{a.arg}=" for a in arguments.kwonlyargs]
    in_order = [name for name in passed if name not in keywords]
    is_enough = len(names) - len(arguments.defaults) <= len(in_order)
    return names[: len(in_order)] == in_order and is_enough and None not in arguments.kw_defaults


def functions(text, name):
    return [node for node in ast.walk(ast.parse(text)) if getattr(node, "name", "") == name]


def defaults(folder, modules):
    """Of each field of each class. A default that is not a literal is left as its node."""
    found = {}
    for text in (text for module in modules for text in texts(folder, module)):
        for kind in (node for node in ast.parse(text).body if isinstance(node, ast.ClassDef)):
            for field in (node for node in kind.body if isinstance(node, ast.AnnAssign)):
                value = field.value
                # vLLM decides such a value later, and until then it is false.
                if isinstance(value, ast.Call) and ast.unparse(value.func) == "RuntimeDefault":
                    value = None
                if isinstance(value, ast.Call):
                    value = next((k.value for k in value.keywords if k.arg == "default"), value)
                found.setdefault(field.target.id, []).append(getattr(value, "value", value))
    return found


@each_version
def test_engine_has_what_its_adapter_uses(package, version):
    folder = engines.source(package, version) / package

    assert _version(str(folder)) == version
    for module, name, passed in CALLS[package]:
        found = [node for text in texts(folder, module) for node in functions(text, name)]
        assert found and all(accepts(node, passed) for node in found), name
    for module, words in TEXTS[package]:
        assert any(words in text for text in texts(folder, module)), words


OWN_CALLS = {
    "vllm": ("v1.engine.async_llm", [], ["0.35.0", "0.36.0"]),
    "sglang": ("srt.managers.tokenizer_*", ["mode"], ["1.0.1"]),
}


@each_version
def test_engines_own_checkpoint_calls_take_what_the_adapter_passes(package, version):
    folder = engines.source(package, version) / package
    module, passed, having = OWN_CALLS[package]
    source = texts(folder, module)
    names = ADAPTERS[package].checkpoint_calls
    found = {name: [node for text in source for node in functions(text, name)] for name in names}

    assert all(found.values()) == (version in having)
    if version in having:
        assert accepts(*found["checkpoint_prepare"], passed)
        assert accepts(*found["checkpoint_state"], []) and accepts(*found["checkpoint_restore"], [])
        states = "".join(
            texts(folder, "v1.engine.__init__") + texts(folder, "srt.managers.io_struct")
        )
        assert all(f'= "{state}"' in states for state in ("running", "preparing", "prepared"))


@pytest.mark.parametrize("version", OWN_CALLS["vllm"][2])
def test_vllms_checkpoint_reads_sleep_mode_only_to_refuse(version):
    folder = engines.source("vllm", version) / "vllm"
    (core,) = texts(folder, "v1.engine.core")
    (prepare,) = functions(core, "checkpoint_prepare")

    assert "if not self.vllm_config.model_config.enable_sleep_mode:" in ast.unparse(prepare)
    assert "getattr(self, method_name)" in core
    # The other use reports the setting at start-up.
    assert core.count("model_config.enable_sleep_mode") == 2
    assert "enable_sleep_mode" not in "".join(texts(folder, "v1.engine.checkpoint_*"))


@pytest.mark.parametrize("version", VERSIONS["vllm"])
def test_no_route_of_vllm_depends_on_the_option_that_the_adapter_adds(version):
    servers = "".join(texts(engines.source("vllm", version) / "vllm", "entrypoints.**.*"))

    assert "include_router" in servers
    assert "enable_cumem_allocator" not in servers


@pytest.mark.parametrize("package", VERSIONS)
def test_oldest_and_newest_versions_are_among_those_checked(package):
    numbers = [tuple(map(int, version.split(".")[:2])) for version in VERSIONS[package]]

    assert (min(numbers), max(numbers)) == (ADAPTERS[package].oldest, ADAPTERS[package].newest)


@each_version
def test_recipe_names_the_engines_options_and_accepts_their_defaults(package, version):
    folder, recipe = engines.source(package, version) / package, ADAPTERS[package].recipe
    fields = defaults(folder, SETTINGS[package])
    options = (*recipe.options, *recipe.automatic)
    names = {option.name for option in options} | {*recipe.sizes}
    names |= {size for variable in recipe.variables for size in variable.sizes}
    # These are no fields: a key that models look up, and argparse's longer names for fields.
    if package == "vllm":
        places, spellings = ["models.**.__init__"], {"decode_backend": '.get("decode_backend"'}
    else:
        places, long_names = SETTINGS[package], (n for n in names if n.endswith("parallel_size"))
        spellings = {name: f'"--{name.replace("_", "-")}"' for name in long_names}
    source = "".join(text for module in places for text in texts(folder, module))

    found = {n for n in names if (spellings[n] in source if n in spellings else n in fields)}

    assert found == {name for name in names if version in ONLY_IN.get(name, [version])}
    for option in options:
        assert list(option.problems(lambda name: fields.get(name, []))) == []


@each_version
def test_recipe_sets_the_variables_that_are_on_by_default_and_no_others(package, version):
    folder = engines.source(package, version) / package
    source = "".join(text for module in VARIABLES[package] for text in texts(folder, module))

    for variable in ADAPTERS[package].recipe.variables:
        if variable.name.startswith("NCCL_"):
            continue
        name = variable.name
        default = re.search(rf'\b{name}(?::.* = | = EnvBool\(|", default=)"?(\w+)', source)
        assert bool(default) == (version in ONLY_IN.get(name, [version])), name
        if default:
            assert (default[1].lower() == "false") == variable.is_opt_in, name
        if default and variable.off != "0":
            assert re.search(rf'\b{name}: Literal\[.*"{variable.off}"', source), name


@pytest.mark.parametrize("version", VERSIONS["vllm"])
def test_vllm_falls_back_where_the_adapter_withholds_a_buffer(version):
    folder = engines.source("vllm", version) / "vllm/distributed/device_communicators"
    (custom,) = texts(folder, "custom_all_reduce")
    (flashinfer,) = texts(folder, "flashinfer_all_reduce")

    for name in ("_has_local_multicast_support", "_init_mnnvl_buffer"):
        (function,) = functions(custom, name)
        first = next(node for node in function.body if not isinstance(node, ast.Expr))
        assert ast.unparse(first.test).startswith("torch_symm_mem is None or"), name
        assert isinstance(first.body[0], ast.Return), name
    (create,) = functions(flashinfer, "_create_workspace")
    assert "return None" in ast.unparse(create)
    assert flashinfer.count(".create_allreduce_fusion_workspace(") == 1
    assert ".create_allreduce_fusion_workspace(" in ast.unparse(create)


@pytest.mark.parametrize("version", ONLY_IN["SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2"])
def test_sglang_can_gather_without_multicast_and_lists_its_own_decisions(version):
    folder = engines.source("sglang", version) / "sglang"
    (text,) = texts(folder, "srt.distributed.device_communicators.triton_symm_mem_ag")

    (gatherer,) = functions(text, "MultimemAllGatherer")
    (initialise,) = functions(ast.unparse(gatherer), "__init__")

    assert "enabled" in [argument.arg for argument in initialise.args.kwonlyargs]
    assert "self._UNINIT if enabled else None" in text
    decisions = 'for _source, declared in getattr(server_args, "_resolved_overrides"'
    assert any(decisions in text for text in texts(folder, "srt.arg_groups.*"))


def test_vllms_own_driver_binding_exports_only_through_the_watched_methods():
    folder = engines.source("vllm", VERSIONS["vllm"][-1]) / "vllm"
    (text,) = texts(folder, "utils.vmm_driver")

    exporting = {
        f"{kind.name}.{method.name}"
        for kind in ast.parse(text).body
        for method in (kind.body if isinstance(kind, ast.ClassDef) else [])
        if isinstance(method, ast.FunctionDef)
        and re.search(r"_fns\['(ex|im)port'\]\(", ast.unparse(method))
    }

    assert exporting == set(WATCHED["vllm.utils.vmm_driver"])


@each_version
def test_every_module_that_can_export_is_accounted_for(package, version):
    folder, adapter = engines.source(package, version) / package, ADAPTERS[package]
    recipe, accounts = adapter.recipe, exporters.ACCOUNTS[package]
    known = {each.name for each in (*recipe.variables, *recipe.options, *recipe.automatic)}
    known |= {*recipe.libraries, *adapter(True).adjustments(), *WATCHED}

    found = exporters.find(folder)

    assert set(accounts) - {exporters.BY_WATCH, exporters.NOT_SERVING} <= known
    assert found
    unaccounted = [
        module
        for module, is_watched in found.items()
        if not any(
            fnmatch(module, pattern)
            for cause, patterns in accounts.items()
            for pattern in patterns
            if is_watched or cause != exporters.BY_WATCH
        )
    ]
    assert unaccounted == []
