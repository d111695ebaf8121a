import codecs
import operator
import re
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod.api import config
from warmpod.api.errors import WarmpodError
from warmpod.api.settings import Floor, Settings

EXAMPLE = Path(__file__).parents[1] / "configs/config.toml"


def refusal(text):
    with pytest.raises(WarmpodError) as caught:
        config.parse(text.encode() if isinstance(text, str) else text, "my.toml")
    return str(caught.value)


def test_example_holds_every_key_at_its_default():
    text = EXAMPLE.read_text()

    assert config.load(str(EXAMPLE)) == Settings()
    for key in config.KEYS:
        assert re.search(rf"^(# )?{key.rpartition('.')[2]} = ", text, re.MULTILINE), key


@pytest.mark.parametrize("saved", [codecs.BOM_UTF8 + b"%s", b"%s\r\n", b"\n\n%s  # note"])
def test_file_is_read_as_editors_save_it(saved):
    assert config.parse(saved % b'log_level = "DEBUG"', "f").log_level == "debug"


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ('store.min_free = "200Gi"', "store.min_free", Floor(size=200 << 30)),
        ('store.min_free = "200 GB"', "store.min_free", Floor(size=200 * 10**9)),
        ('store.min_free = "15%"', "store.min_free", Floor(share=0.15)),
        ('capture.ready_timeout = "7d"', "capture.ready_timeout", 7 * 86400),
        ('capture.concurrency = "3"', "capture.concurrency", 3),
        ('gpu.resident_helper = "False"', "gpu.resident_helper", False),
        ('store.max_size = "None"', "store.max_size", 0),
        ("store.expire_after = 0", "store.expire_after", 0),
        ('kubernetes.kubeconfig = ""', "kubernetes.kubeconfig", ""),
        ('store.registries = ["HTTPS://a.example/"]', "store.registries", ("a.example",)),
        ("gpu.timeout = 90", "gpu.timeout", 90),
        ('listen = "unix:///run/x.sock"', "listen", "/run/x.sock"),
    ],
)
def test_values_are_read_as_people_write_them(line, field, value):
    assert operator.attrgetter(field)(config.parse(line.encode(), "f")) == value


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[store]\nmin_fre = 1", ["'store.min_fre'", "nearest valid one is store.min_free"]),
        ('log_level = "loud"', ["log_level", "'loud'", "debug, info, warning, error"]),
        ("[capture]\nconcurrency = true", ["capture.concurrency", "from 1 to 64"]),
        ('listen = "cri.sock"', ["listen", "absolute path"]),
        ('listen = "/run/containerd/containerd.sock"', ["the same socket"]),
        ("store.max_size = 200", ["store.max_size", 'at least "1Mi"']),
        ("gpu.timeout = 0", ["gpu.timeout", 'from "1s" to "7d"']),
        ("metrics.listen = 9478", ["metrics.listen", "an address and a port"]),
        (f'run_dir = "/{"é" * 45}"', ["run_dir", "up to 90 bytes"]),
        ('runtimes = ["runc", "/bin/runc"]', ["runtimes", "differently named"]),
        ('state_dir = "/"', ["state_dir"]),
        ("listen = ?", ["not valid TOML", "line 1"]),
        ("a = " + "[" * 5000, ["not valid TOML"]),
        (b"\n# caf\xe9", ["line 2 is not UTF-8"]),
        (b"#" * (2 << 20), ["larger than 64 KiB"]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_wrong_config_names_the_file_the_key_and_what_is_allowed(text, words):
    message = refusal(text)

    assert message.startswith("my.toml: ")
    assert [word for word in words if word not in message] == []


def test_stored_settings_are_read_back_whatever_a_config_file_may_say():
    settings = Settings().changed(gpu_timeout=0.01, store_min_free=Floor(5), log_level="debug")

    assert msgspec.json.decode(msgspec.json.encode(settings), type=Settings) == settings


@given(
    st.sampled_from(sorted(config.KEYS)),
    st.sampled_from(
        ["1", "-1", "nan", "inf", "true", '""', '"x"', "[]", "[1]", "{}", "1979-05-27"]
    ),
)
def test_any_value_is_taken_or_refused_by_name(key, value):
    try:
        config.parse(f"{key} = {value}".encode(), "f")
    except WarmpodError as error:
        assert key in str(error)


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("min_free = 20", '"20%" or "20Gi"'),
        ("min_free = 0.2", '"20%"'),
        ('min_free = "200"', '"200Gi"'),
        ("expire_after = 30", '"30d" or "30s"'),
        ('expire_after = "6M"', '"6min" for minutes, or "180d" for months'),
        ('expire_after = "6m"', '"6min" for minutes, or "180d" for months'),
        ('timeout = "1 M"', '"1min" for minutes, or "30d" for months'),
    ],
)
def test_ambiguous_value_is_refused_with_its_likely_meanings(line, meant):
    with pytest.raises(WarmpodError, match=f"store.{line.split()[0]} = .* is ambiguous") as caught:
        config.parse(f"[store]\n{line}\n".encode(), "f")

    assert str(caught.value).endswith(f"Write {meant}.")


def test_share_needs_no_quotes_and_a_short_timeout_no_unit():
    settings = config.parse(b"[store]\r\nmin_free = 15% # a\r\ntimeout = 3\r\n", "f")

    assert (settings.store.min_free.share, settings.store.timeout) == (0.15, 3)
