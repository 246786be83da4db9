"""`trtpool infer`, and pictures through a real pool."""

import json
import os
import subprocess
import sys
import tracemalloc

import matplotlib
import numpy as np
import onnx
import pytest
import yaml
from click.testing import CliRunner
from PIL import Image

from tests.vision.kit import COLOURS, PIXELS, model, saved, solid
from trtpool import Pool
from trtpool.cli import infer, main
from trtpool.errors import InputError

NAMES = ["red", "green", "blue"]
BOX = """box (float[N, 3, 32, 32] x) => (float[N, 1, 6] found) {
    mean = ReduceMean<axes = [1, 2, 3], keepdims = 1>(x)
    last = Constant<value = int64[1] {3}>()
    rows = Squeeze(mean, last)
    zero = Constant<value = float {0}>()
    none = Mul(rows, zero)
    box = Constant<value = float[1, 1, 6] {8, 16, 24, 28, 0.75, 2}>()
    found = Add(none, box)
}"""
MODELS = {
    "classes": {
        "path": "colours.onnx",
        "max_batch": 4,
        "image": {},
        "postprocess": {"task": "classify", "labels": NAMES},
    },
    "masks": {"path": "pixels.onnx", "image": {"resize": "letterbox"}, "postprocess": {"task": "segment"}},
    "boxes": {"path": "box.onnx", "image": {}, "postprocess": {"task": "yolo_end2end", "labels": NAMES}},
    "tensors": {"path": "colours.onnx"},
    "hooked": {"path": "colours.onnx", "image": {}, "after": "my_hooks:brightest"},
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    for name, text in {"colours": COLOURS, "pixels": PIXELS, "box": BOX}.items():
        onnx.save(model(text), folder / f"{name}.onnx")
    (folder / "my_hooks.py").write_text(
        "print('hello', flush=True)\ndef brightest(outputs): return {'top': outputs['logits'].max()}"
    )
    (folder / "pool.yaml").write_text(yaml.safe_dump({"devices": "cpu", "models": MODELS}))
    return folder / "pool.yaml"


@pytest.fixture(scope="module")
def pool(config):
    with Pool(config) as pool:
        yield pool


@pytest.fixture
def run(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        result = CliRunner().invoke(
            main, ["infer", "--address", pool.address, *arguments], catch_exceptions=False
        )
        return result, [json.loads(line) for line in result.stdout.splitlines()]

    return run


def test_a_job_of_mixed_pictures_is_split_and_a_bad_one_keeps_its_number(pool, tmp_path):
    (tmp_path / "blue.png").write_bytes(saved(Image.new("RGB", (9, 300), "blue"), "PNG"))
    pictures = [saved(Image.new("RGB", (70, 90), "red")), solid("green"), tmp_path / "blue.png"] * 4
    with pool.client() as client:
        bad, good = (client.submit(batch, model="classes") for batch in ([*pictures, b"junk"], pictures))
        assert good.result()["labels"][:, 0].tolist() == NAMES * 4
        with pytest.raises(InputError, match="picture 12: "):
            bad.result()
        assert client.infer([], model="classes")["labels"].shape == (0, 3)
        assert client.infer(pictures, model="hooked")["top"] == pytest.approx(10)


def test_a_folder_with_a_bad_file(run, tmp_path):
    (tmp_path / "in/été").mkdir(parents=True)
    for name, colour in {
        "a.JPG": "red",
        "été/b.png": "blue",
        "z.webp": "green",
        ".hidden.png": "red",
    }.items():
        Image.new("RGB", (50, 40), colour).save(tmp_path / "in" / name)
    (tmp_path / "in/[bold]b.jpg").write_text("no picture")
    (tmp_path / "in/notes.txt").write_text("passed over")
    np.save(tmp_path / "frame.npy", solid("red"))
    for _ in range(2):  # the second run must not read the first one's drawings
        result, lines = run("in", "missing.jpg", "frame.npy", "-m", "classes", "--draw", "in/drawn")
        assert [(line["file"], "error" in line or line["outputs"]["labels"][0]) for line in lines] == [
            ("in/[bold]b.jpg", True),
            ("in/a.JPG", "red"),
            ("in/z.webp", "green"),
            ("in/été/b.png", "blue"),
            ("missing.jpg", True),
            ("frame.npy", "red"),
        ]
    assert result.exit_code == 1 and "[bold]b.jpg" in result.stderr and "2 of 6 files failed" in result.stderr
    assert len(list((tmp_path / "in/drawn").rglob("*.jpg"))) == 4


def test_boxes_and_masks_are_drawn_where_they_belong(run):
    Image.new("RGB", (320, 160)).save("dark.png")
    _, (line,) = run("dark.png", "-m", "boxes", "--draw", "out")
    assert line["outputs"] == {
        "count": 1, "boxes": [[80, 80, 240, 140]], "classes": [2], "scores": [0.75], "labels": ["blue"],
    }  # fmt: skip
    drawn = np.asarray(Image.open("out/dark.png.jpg").convert("L"))
    assert drawn[110, 80] > 60 and drawn[110, 239] > 60 and drawn[110, 160] < 10 and drawn[110, 260] < 10

    flag = np.hstack([solid("red", 64, 64), solid("blue", 64, 64)])
    np.save("flag.npy", flag)
    run("flag.npy", "-m", "masks", "--draw", "out")
    changed = np.abs(np.asarray(Image.open("out/flag.npy.jpg"), int) - flag[..., ::-1]).max(2) > 30
    assert not changed[:, :60].any() and changed[:, 68:].all()


@pytest.mark.parametrize("has_font", [True, False])
def test_labels_beyond_ascii_are_drawn_where_the_font_is_installed(tmp_path, has_font):
    fonts = matplotlib.get_data_path() if has_font else str(tmp_path)
    check = """if True:
        import numpy as np
        from trtpool.vision.draw import draw

        answer = {"classes": np.array([0]), "scores": np.array([1.0])}
        black = np.zeros((99, 99, 3), np.uint8)
        print(len({draw(black, answer | {"labels": np.array([name])}).tobytes() for name in "ÄéЖ"}))
    """
    env = os.environ | {"XDG_DATA_HOME": fonts, "XDG_DATA_DIRS": fonts}
    different = subprocess.check_output([sys.executable, "-c", check], env=env, text=True)
    assert int(different) == (3 if has_font else 1)


def test_arrays_with_and_without_a_batch_axis(run, tmp_path):
    ones = np.ones((2, 3, 32, 32), np.float32)
    np.save("a.npy", ones[0])
    np.save("b.npy", ones * np.nan)
    np.savez("c.npz", x=ones[:1])
    np.save("d.npy", np.array([{}]), allow_pickle=True)
    np.save("e.npy", ones[..., :5])
    (tmp_path / "f.npy").write_bytes(b"")
    _, lines = run(".", "-m", "tensors")
    assert [line["outputs"]["logits"] for line in lines[:3]] == [[10] * 3, [[None] * 3] * 2, [[10] * 3]]
    assert ["error" in line for line in lines[3:]] == [True] * 3 and "has shape" in lines[4]["error"]


def test_damaged_arrays_and_pipes_do_not_end_the_run(run, tmp_path):
    np.save("good.npy", np.ones((3, 32, 32), np.float32))
    np.savez_compressed("deflated.npz", x=np.arange(3072.0))
    packed = (tmp_path / "deflated.npz").read_bytes()
    (tmp_path / "deflated.npz").write_bytes(packed[:60] + b"\xff" * 40 + packed[100:])
    (tmp_path / "header.npy").write_bytes((tmp_path / "good.npy").read_bytes().replace(b"32)", b"32 ", 1))
    (tmp_path / "text.npy").write_text("1, 2, 3, 4, 5")
    os.mkfifo("pipe.npy")
    _, lines = run(".", "-m", "tensors")
    assert [line["file"] for line in lines if "outputs" in line] == ["good.npy"]
    errors = [line["error"] for line in lines if "error" in line]
    assert len(errors) == 3 and all("as NumPy data" in text and "pickle" not in text for text in errors)


def test_a_batch_is_not_drawn_and_a_full_disk_is_named(run):
    np.savez("batch.npz", x=np.zeros((2, 9, 9, 3), np.uint8))
    assert "holds a batch" in run("batch.npz", "-m", "classes", "--draw", "out")[1][0]["error"]
    result, _ = run("batch.npz", "-m", "classes", "-o", "/dev/full")
    assert result.exit_code == 1 and "No space left" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["."], "choose one of"),
        ([".", "-m", "classes"], "found no files"),
        ([".", "-m", "classes", "--draw", "."], "other than the one being read"),
        ([".", "-m", "tensors", "--draw", "out"], "`image:`"),
    ],
)
def test_mistakes_are_explained(run, arguments, reason):
    result, _ = run(*arguments)
    assert result.exit_code and reason in result.stderr


def test_walking_a_folder_takes_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(infer, "SORTED_RUN", 50)
    peaks = []
    for count in 200, 4000:
        for number in range(count):
            (tmp_path / f"{number}.jpg").touch()
        tracemalloc.start()
        assert sum(1 for _ in infer._walk([tmp_path], {".jpg"}, None)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_a_config_starts_its_own_pool_whose_hooks_stay_out_of_the_results(config, tmp_path):
    Image.new("RGB", (50, 40), "blue").save(tmp_path / "a.jpg")
    command = [sys.executable, "-m", "trtpool", "infer", "-c", config, "-m", "classes", tmp_path / "a.jpg"]
    assert json.loads(subprocess.check_output(command))["outputs"]["labels"][0] == "blue"
