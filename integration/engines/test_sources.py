"""Each name that an adapter uses, held against the engine's published source."""

import ast

import pytest

from guest.warmpod_engines import ADAPTERS, _version
from integration.node import engines

VERSIONS = {"vllm": ["0.31.0", "0.33.0", "0.35.0"], "sglang": ["0.5.10", "0.5.17", "1.0.1"]}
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
        ("v1.worker.gpu_worker", "checkpoint_prepare", []),
        ("v1.worker.gpu_worker", "checkpoint_restore", []),
    ],
    "sglang": [
        ("srt.server_args", "prepare_server_args", ["argv"]),
        ("srt.managers.tokenizer_*", "release_memory_occupation", ["obj", "request"]),
        ("srt.managers.tokenizer_*", "resume_memory_occupation", ["obj", "request"]),
    ],
}
TEXTS = {
    "vllm": [
        ("engine.arg_utils", "    enable_sleep_mode: bool"),
        ("engine.arg_utils", "    kv_transfer_config: "),
        ("envs", '"VLLM_WORKER_MULTIPROC_METHOD"'),
        ("v1.engine.async_llm", "class AsyncLLM("),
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
        ("srt.managers.tokenizer_manager", "class TokenizerManager("),
        ("srt.managers.tokenizer_manager", "self.rid_to_state"),
    ],
}


def texts(folder, module):
    return [file.read_text() for file in folder.glob(f"{module.replace('.', '/')}.py")]


def accepts(function, passed):
    arguments = function.args
    names = [a.arg for a in arguments.args if a.arg != "self"]
    keywords = [f"{a.arg}=" for a in arguments.kwonlyargs]
    in_order = [name for name in passed if name not in keywords]
    is_enough = len(names) - len(arguments.defaults) <= len(in_order)
    return names[: len(in_order)] == in_order and is_enough and None not in arguments.kw_defaults


@pytest.mark.parametrize(
    ("package", "version"), [(name, each) for name in VERSIONS for each in VERSIONS[name]]
)
def test_engine_has_what_its_adapter_uses(package, version):
    folder = engines.source(package, version) / package

    assert _version(str(folder)) == version
    for module, name, passed in CALLS[package]:
        nodes = (node for text in texts(folder, module) for node in ast.walk(ast.parse(text)))
        found = [node for node in nodes if getattr(node, "name", "") == name]
        assert found and all(accepts(node, passed) for node in found), name
    for module, words in TEXTS[package]:
        assert any(words in text for text in texts(folder, module)), words


@pytest.mark.parametrize("package", VERSIONS)
def test_oldest_and_newest_versions_are_among_those_checked(package):
    numbers = [tuple(map(int, version.split(".")[:2])) for version in VERSIONS[package]]

    assert (min(numbers), max(numbers)) == (ADAPTERS[package].oldest, ADAPTERS[package].newest)
