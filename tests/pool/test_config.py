"""Config files as people write and save them."""

import pytest

from trtpool import ConfigError, PoolClient
from trtpool.config import load_config

MODELS = "models: {net: {path: net.onnx}}\n"
CLEAN = """# Modèles
devices: cpu
log: json
limits:
  job_bytes: 64MiB
models:
  réseau:
    path: net.onnx
"""


@pytest.fixture
def load(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    (folder / "net.onnx").touch()

    def load(text, encoding="utf-8"):
        (folder / "pool.yaml").write_bytes(text.encode(encoding))
        return load_config(folder / "pool.yaml")

    return load


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        (CLEAN.replace("\n", "  \n").rstrip(), "utf-8"),
        (CLEAN.replace("cpu", "CPU").replace("json", "JSON").replace("64MiB", "64 mib"), "utf-8"),
        (f"---\n{CLEAN}timeouts:\n  # hang: 5\n", "utf-8"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, text, encoding):
    config = load(text, encoding)
    assert config.model_dump() == load(CLEAN).model_dump()
    assert config.limits.job_bytes == 64 << 20
    assert config.models["réseau"].path == config.folder / "net.onnx"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ["`models:` section"]),
        ("devices: cpu", ["models: this key is required"]),
        ("models: {net: net.onnx}", ["models.net: 'net.onnx'", "key: value"]),
        ("models: {net: {path: nett.onnx}}", ["models.net.path: 'nett.onnx'", "relative to the config"]),
        ("models: {net: {path: net.onnx, max_bach: 8}}", ["models.net.max_bach: 8", "mean 'max_batch'?"]),
        ("models: {net: {path: net.onnx, precision: fp61}}", ["precision: 'fp61'", "'fp16'"]),
        ("models: {net: {path: net.onnx, after: hooks.py}}", ["after: 'hooks.py'", "module:function"]),
        ("models: {net: {path: net.onnx, image: {mean: [104, 117, 123]}}}", ["net.image", "`scale: 1`"]),
        ("models: {a/b: {path: net.onnx}}", ["'a/b'", "letters"]),
        (f"models: {{net: {{path: {'x' * 300}}}}}", ["models.net.path", "too long"]),
        ("models:\n  net: {path: net.onnx}\n  net: {path: net.onnx}", ["'net' appears twice", "line 3"]),
        ("models:\n\tnet: {path: net.onnx}", ["line 2"]),
        ("models: !!python/object/apply:os.getpid []", ["python/object"]),
        ("models: " + "[" * 2000, ["cannot read"]),
        (MODELS + "max_batch: 8", ["max_batch: 8", "unknown key here"]),
        (MODELS + "devices: 0,1", ["devices: '0,1'", "[0, 1]"]),
        (MODELS + "devices: [0, 0]", ["devices: [0, 0]", "distinct"]),
        (MODELS + "listen: localhost:5555", ["listen", "localhost:5555", "tcp://HOST:PORT"]),
        (MODELS + "listen: 5555", ["listen", "5555", "tcp://HOST:PORT"]),
        (MODELS + "listen: tcp://0.0.0.0:5555", ["tcp://0.0.0.0:5555", "trtpool keygen"]),
        (MODELS + "limits: {client_bytes: 0}", ["limits.client_bytes: 0", "greater than 0"]),
        (MODELS + f"limits: {{job_bytes: {10**30}}}", ["limits.job_bytes", "less than"]),
        (MODELS + "lanes: 0\ntimeouts: {hang: 5s}", ["lanes: 0", "timeouts.hang: '5s'", "number"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_mistake_is_named_with_its_value_and_fix(load, text, words):
    with pytest.raises(ConfigError) as refusal:
        load(text)
    assert [word for word in ["pool.yaml", *words] if word not in str(refusal.value)] == []


@pytest.mark.parametrize("address", ["localhost:1", "tcp://localhost", "tcp://127.0.0.1:1/x", "ipc://"])
def test_a_client_refuses_what_is_no_address(address):
    with pytest.raises(ConfigError, match="tcp://HOST:PORT"):
        PoolClient(address)


def test_names_stay_as_typed_and_keywords_take_any_case(tmp_path):
    (tmp_path / "net.onnx").touch()
    (tmp_path / "pool.yaml").write_text("""
        log: JSON
        models:
          1.10: &first
            path: net.onnx
            precision: FP16
            image: {channels: BGR}
            postprocess: {task: Classify, labels: [010, 1.50, 12:30, no, null]}
          010: {<<: *first, max_batch: 8}
    """)
    config = load_config(tmp_path / "pool.yaml")
    assert list(config.models) == ["1.10", "010"]
    model = config.models["010"]
    assert model.postprocess.labels == ("010", "1.50", "12:30", "no", "null")
    assert (config.log, model.precision, model.image.channels, model.max_batch) == ("json", "fp16", "bgr", 8)


def test_a_missing_pair_of_brackets_is_named(tmp_path):
    (tmp_path / "pool.yaml").write_text("models: {net: {path: pool.yaml, keep_fp32: Conv}}")
    with pytest.raises(ConfigError, match="keep_fp32: 'Conv': this needs a list in square brackets"):
        load_config(tmp_path / "pool.yaml")
