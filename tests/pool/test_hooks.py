"""The stages around a model, as a caller meets them."""

import numpy as np
import pytest

from tests import models
from trtpool import ConfigError, JobError, Pool, PoolClient

HOOKS = """
import numpy as np

def lengths(inputs):
    return {"x": [[len(word)] * 4 for word in inputs["input"]]}

def answer(outputs):
    return {
        3: {"words": np.array(["a", "\\xe9t\\xe9"], object)},
        5: {str(n): n for n in range(2000)},
        7: {"k" * 2000: 1},
        9: {"deep": np.ones([1] * 17)},
    }[int(outputs["y"][0, 0])]
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooks")
    (folder / "words.py").write_text(HOOKS)
    entry = models.entry(folder, "affine", before="words:lengths", after="words:answer")
    with Pool({"models": {"m": entry}, "devices": "cpu", "folder": folder}) as pool, pool.client() as client:
        yield client


def test_text_may_be_python_objects_as_in_pandas(client):
    assert client.infer(np.array(["a", "bcd"], object))["words"].tolist() == ["a", "\xe9t\xe9"]


@pytest.mark.parametrize("word", ["ab", "abc", "abcd"])
def test_a_result_past_the_limits_fails_only_its_job(client, word):
    bad, good = client.submit([word]), client.submit(["a"])
    with pytest.raises(JobError, match=r"words:answer.*the limits are"):
        bad.result()
    assert len(good.result()["words"]) == 2


def test_a_failed_load_names_the_model_once(tmp_path):
    with pytest.raises(ConfigError, match=r"^model 'm': `image:` needs"):
        Pool({"models": {"m": models.entry(tmp_path, "affine", image=True)}, "devices": "cpu"}).start()


def test_a_sole_input_arrives_whole_in_any_byte_order_and_strides(serve, tmp_path):
    entry = models.entry(tmp_path, "affine", before="tests.pool.hooks:name_input")
    pool = serve(models={"m": entry}, listen=["ipc://pool.sock", "tcp://127.0.0.1:0"])
    for address in (pool.address, pool.tcp):
        with PoolClient(address) as client:
            for x in (models.rows(2), models.rows(2000)):
                for same in (x, x.astype(">f4"), np.asfortranarray(x), np.broadcast_to(x, x.shape)):
                    np.testing.assert_allclose(client.infer(same)["y"], x * 2 + 1, atol=1e-5)
