import pickle
import zipfile

import numpy as np
import onnxruntime
import pytest

from trtpool.build.graph import describe
from trtpool.config.build import BuildConfig

torch = pytest.importorskip("torch")

from tests.build import torch_models  # noqa: E402

MODELS = torch_models.__name__


@pytest.fixture
def trained():
    torch.manual_seed(0)
    model = torch_models.small()
    model(torch.randn(16, 4) * 3)
    return model.eval()


def assert_same(path, model, shape=(5, 4)):
    x = torch.randn(shape)
    session = onnxruntime.InferenceSession(path)
    [y] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(y, model(x).detach().numpy(), atol=1e-4)


def test_a_factory_with_a_training_checkpoint(trtpool, trained):
    state = {f"module.{name}": tensor for name, tensor in trained.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, "checkpoint.pth")
    said = trtpool("export", f"{MODELS}:small", "--weights", "checkpoint.pth", "--input-shape", "1x4")
    assert "Wrote small.onnx" in said
    assert_same("small.onnx", trained)
    assert_same("small.onnx", trained, (1, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["whole", "script", "program"])
def test_a_saved_model_loads_only_with_permission(trtpool, here, trained, kind):
    shape = ["--input-shape", "1,4"]
    if kind == "whole":
        torch.save(trained, "m.pt")
    elif kind == "script":
        if not hasattr(torch.jit, "script"):
            pytest.skip("this PyTorch has no TorchScript")
        torch.jit.script(trained).save("m.pt")
    else:
        dynamic = ({0: torch.export.Dim("rows")},)
        with (here / "m.pt").open("wb") as file:
            torch.export.save(torch.export.export(trained, (torch.ones(2, 4),), dynamic_shapes=dynamic), file)
        shape = []
    assert "--allow-pickle" in trtpool("export", "m.pt", *shape, fails=True)
    trtpool("export", "m.pt", *shape, "--allow-pickle")
    assert_same("m.onnx", trained)


@pytest.mark.skipif(hasattr(torch.jit, "load"), reason="this PyTorch has TorchScript")
def test_torchscript_is_refused_by_name_where_pytorch_lacks_it(trtpool):
    with zipfile.ZipFile("m.pt", "w") as archive:
        archive.writestr("m/constants.pkl", b"")
    assert "is TorchScript" in trtpool("export", "m.pt", "--allow-pickle", fails=True)


def test_nothing_in_a_pickle_runs_without_permission(trtpool, here):
    class Touches:
        def __reduce__(self):
            return open, ("touched", "w")

    torch.save(Touches(), "zipped.pt")
    (here / "plain.pt").write_bytes(pickle.dumps(Touches(), protocol=2))
    for name in ("zipped.pt", "plain.pt"):
        assert "--allow-pickle" in trtpool("export", name, "--input-shape", "1x4", fails=True)
        assert "--allow-pickle" in trtpool("export", f"{MODELS}:small", "--weights", name, fails=True)
    assert not (here / "touched").exists()


def test_named_inputs_and_outputs_with_a_dynamic_length(trtpool):
    shapes = ["--input-shape", "ids:1xlength=6:int64", "--input-shape", "mask:1xlength=6:bool"]
    trtpool("export", f"{MODELS}:Attention", *shapes, "-o", "m.onnx")
    graph = describe(BuildConfig(path="m.onnx"))
    assert [(spec.name, spec.dtype, spec.dims) for spec in graph.inputs] == [
        ("ids", "int64", ("batch", "length")),
        ("mask", "bool", ("batch", "length")),
    ]
    assert [spec.name for spec in graph.outputs] == ["states", "pooled"]
    assert graph.mixes_rows is None


@pytest.mark.parametrize("source", ["timm:test_vit", "torchvision:squeezenet1_1"])
def test_a_fine_tuned_model_by_name(trtpool, source):
    import timm
    import torchvision
    from safetensors.torch import save_file

    library, name = source.split(":")
    model = (timm.create_model if library == "timm" else torchvision.models.get_model)(name, num_classes=3)
    save_file(model.state_dict(), "w.safetensors")
    assert "image: {mean: [" in trtpool("export", source, "--weights", "w.safetensors")
    graph = describe(BuildConfig(path=f"{name}.onnx"))
    assert graph.mixes_rows is None
    assert_same(f"{name}.onnx", model.eval(), (3, *graph.inputs[0].shape[1:]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet50"], "timm:resnet50"),
        (["timm:resnet5O"], "Unknown model"),
        (["absent:factory"], "No module named 'absent'"),
        (["os:getcwd"], "not a torch.nn.Module"),
        (["weights.pt"], "holds only weights"),
        (["notes.pt"], "not a PyTorch or safetensors file"),
        ([f"{MODELS}:small"], "--input-shape 1x3x224x224"),
        ([f"{MODELS}:small", "--input-shape", "four"], "is not like"),
        ([f"{MODELS}:small", "--input-shape", "1x5"], "fails in PyTorch on input float32 (2, 5)"),
        (
            [f"{MODELS}:small", "--input-shape", "1x4", "--keep-output", "logits"],
            "returns the tensors ['output']",
        ),
        ([f"{MODELS}:Attention", "--weights", "weights.pt"], "Missing key"),
        ([f"{MODELS}:Noisy", "--input-shape", "1x4"], "off PyTorch's"),
        ([f"{MODELS}:FrozenBatch", "--input-shape", "1x3"], "--fixed-batch"),
    ],
)
def test_what_cannot_be_exported_says_why_and_leaves_no_file(trtpool, here, trained, arguments, message):
    torch.save(trained.state_dict(), "weights.pt")
    (here / "notes.pt").write_text("not a model")
    assert message in trtpool("export", *arguments, fails=True)
    assert sorted(file.name for file in here.iterdir()) == ["notes.pt", "weights.pt"]


def test_a_fixed_batch(trtpool):
    trtpool("export", f"{MODELS}:FrozenBatch", "--input-shape", "2x3", "--fixed-batch", "-o", "m.onnx")
    assert describe(BuildConfig(path="m.onnx")).inputs[0].shape == (2, 3)


def test_no_pretrained_downloads_not_even_a_backbone(here, monkeypatch):
    pytest.importorskip("torchvision")
    from trtpool.build import torch_sources

    monkeypatch.setenv("TORCH_HOME", str(here))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, *_, **__: pytest.fail(url))
    model = torch_sources.load("torchvision:lraspp_mobilenet_v3_large", pretrained=False).model
    assert model(torch.zeros(1, 3, 64, 64))["out"].shape == (1, 21, 64, 64)


def test_pytorchs_transformer_layer_builds_in_fp16(trtpool):
    trtpool("export", f"{MODELS}:encoder_layer", "--input-shape", "1x10x64")
    assert "error against FP32" in trtpool("build", "encoder_layer.onnx", "--fp16")
