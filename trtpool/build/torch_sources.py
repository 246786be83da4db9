"""Find the PyTorch model that `trtpool export` is asked for. Nothing is unpickled without permission."""

import importlib
import inspect
import io
import pickle
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from trtpool.build.export import BATCH, Input, jit
from trtpool.errors import BuildError

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
_PICKLE = "loading it runs code from the file. If you trust the file, add --allow-pickle"


@dataclass(frozen=True)
class Source:
    model: torch.nn.Module
    inputs: tuple[Input, ...] = ()
    """Where the source itself knows them."""
    image: Mapping[str, Any] | None = None
    """The `image:` section that matches the model's training, where the source knows it."""


def load(
    name: str, weights: Path | None = None, pretrained: bool = True, allow_pickle: bool = False
) -> Source:
    """`name` is timm:NAME, torchvision:NAME, module:factory or a saved file."""
    state = _read_weights(weights, allow_pickle) if weights else None
    library, colon, model_name = name.partition(":")
    try:
        if Path(name).is_file():
            source = _from_file(Path(name), allow_pickle)
        elif not colon:
            raise BuildError(f"{name!r} is no file; a model by name is timm:{name} or torchvision:{name}")
        elif library == "timm":
            source = _from_timm(model_name, pretrained and not state, state)
        elif library == "torchvision":
            source = _from_torchvision(model_name, pretrained and not state, state)
        else:
            source = _from_factory(library, model_name)
        if state:
            source.model.load_state_dict(state)
    except BuildError:
        raise
    except Exception as error:  # The user's code, a download or a mismatch of weights: anything at all.
        raise BuildError(f"cannot load {name}: {type(error).__name__}: {str(error)[:2000]}") from None
    return source


def _from_timm(name: str, pretrained: bool, state: Mapping[str, torch.Tensor] | None) -> Source:
    import timm

    model = timm.create_model(name, pretrained=pretrained, exportable=True, **_classes(state))
    data = timm.data.resolve_model_data_config(model)  # type: ignore[attr-defined,no-untyped-call]
    image = _recipe(data["mean"], data["std"], data["interpolation"], data["crop_pct"])
    return Source(model.eval(), (Input("input", (1, *data["input_size"])),), image)


def _from_torchvision(name: str, pretrained: bool, state: Mapping[str, torch.Tensor] | None) -> Source:
    from torchvision import models

    default = models.get_model_weights(name).DEFAULT
    recipe = default.transforms()
    classifies = hasattr(recipe, "crop_size") and len(recipe.crop_size) == 1
    options = _classes(state) if classifies else {}
    if not pretrained and "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters:
        options["weights_backbone"] = None  # Or it downloads the backbone's weights all the same.
    model = models.get_model(name, weights=default if pretrained else None, **options).eval()
    if not classifies:
        return Source(model)
    [size], [resized] = recipe.crop_size, recipe.resize_size
    image = _recipe(recipe.mean, recipe.std, recipe.interpolation.value, size / resized)
    return Source(model, (Input("input", (1, 3, size, size)),), image)


def _classes(state: Mapping[str, torch.Tensor] | None) -> dict[str, Any]:
    """A fine-tuned classifier has its own number of classes, which its last bias shows."""
    heads = ("fc.", "head.", "heads.", "classifier.")
    biases = [name for name in state or () if name.startswith(heads) and name.endswith(".bias")]
    return {"num_classes": len(state[biases[-1]])} if state and biases else {}


def _recipe(mean: Any, std: Any, interpolation: str, crop: float) -> dict[str, Any]:
    resampling = "bicubic" if interpolation == "bicubic" else "antialias"
    cropping = {"resize": "crop", "crop_fraction": round(min(crop, 1), 4)}
    return {"mean": list(mean), "std": list(std), "interpolation": resampling, **cropping}


def _from_factory(module: str, attribute: str) -> Source:
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` would: the model's code is usually right here.
    made = reduce(getattr, attribute.split("."), importlib.import_module(module))
    return _module(made if isinstance(made, torch.nn.Module) else made(), f"{module}:{attribute}")  # type: ignore[operator]


def _from_file(path: Path, allow_pickle: bool) -> Source:
    members = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
    is_program = any(member.endswith("/archive_format") for member in members)
    is_script = any(member.endswith("/constants.pkl") for member in members)
    if not is_program and not is_script and _safe_load(path) is not None:
        raise BuildError(
            f"{path} holds only weights. Name the architecture too: "
            f"trtpool export timm:NAME (or torchvision:NAME, or module:factory) --weights {path}"
        )
    if is_script and not hasattr(jit, "load"):
        raise BuildError(
            f"{path} is TorchScript, which PyTorch {torch.__version__} cannot load; "
            "export it with `pip install 'torch<2.15'`"
        )
    if not allow_pickle:  # Exported programs and TorchScript have pickles inside as well.
        raise BuildError(f"{path} is a saved model, and {_PICKLE}")
    if is_program:
        return _from_program(torch.export.load(io.BytesIO(path.read_bytes())))  # By path, it insists on .pt2.
    sys.path.insert(0, str(Path.cwd()))
    saved = jit.load(path, "cpu") if is_script else torch.load(path, "cpu", weights_only=False)
    return _module(saved.get("model", saved) if isinstance(saved, dict) else saved, str(path))


class _Positional(torch.nn.Module):
    """A program takes its inputs only as they were given at export, by keyword or nested."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.program, self.structure = program.module(), program.call_spec.in_spec

    def forward(self, *tensors: torch.Tensor) -> Any:
        arguments, keywords = self.structure.unflatten(tensors)
        return self.program(*arguments, **keywords)


def _from_program(program: torch.export.ExportedProgram) -> Source:
    """A program's dynamic axes were decided when it was exported, so they are taken as they are."""
    values = {node.name: node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"}
    examples = {name: values[name] for name in program.graph_signature.user_inputs}
    batch = {str(value.shape[0]) for value in examples.values() if value.ndim}
    inputs = []
    for name, value in examples.items():
        symbols = {axis: size for axis, size in enumerate(value.shape) if isinstance(size, torch.SymInt)}
        shape = tuple(
            size.node.hint or 8 if axis in symbols else size for axis, size in enumerate(value.shape)
        )
        axes = {axis: BATCH if str(size) in batch else str(size) for axis, size in symbols.items()}
        inputs.append(Input(str(name), shape, str(value.dtype).removeprefix("torch."), axes))
    return Source(_Positional(program), tuple(inputs))


def _module(model: object, origin: str) -> Source:
    if not isinstance(model, torch.nn.Module):
        raise BuildError(f"{origin} gives a {type(model).__name__}, not a torch.nn.Module")
    unwrapped = model.module if isinstance(model, torch.nn.DataParallel) else model
    return Source(unwrapped.cpu().float().eval())


def _safe_load(path: Path) -> Any:
    """A file of tensors and plain data, or None if it may hold other objects."""
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        # Newer versions of PyTorch refuse a bare pickle, the format before 1.6, without looking inside.
        if isinstance(error, pickle.UnpicklingError) and ("GLOBAL" in str(error) or _is_bare_pickle(path)):
            return None
        raise BuildError(f"{path} is not a PyTorch or safetensors file, or is cut short") from None


def _is_bare_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def _read_weights(path: Path, allow_pickle: bool) -> dict[str, torch.Tensor]:
    saved = _safe_load(path)
    if saved is None:
        if not allow_pickle:
            raise BuildError(f"{path} may hold more than tensors, so {_PICKLE}")
        sys.path.insert(0, str(Path.cwd()))
        try:
            saved = torch.load(path, "cpu", weights_only=False)
        except Exception as error:
            raise BuildError(f"cannot load {path}: {type(error).__name__}: {error}") from None
    if isinstance(saved, Mapping):
        saved = next((saved[key] for key in _CHECKPOINT_KEYS if key in saved), saved)
    state = saved.state_dict() if isinstance(saved, torch.nn.Module) else saved
    if not isinstance(state, Mapping) or not state or not all(map(torch.is_tensor, state.values())):
        raise BuildError(f"{path} holds no state dict, neither by itself nor under {list(_CHECKPOINT_KEYS)}")
    for prefix in ("module.", "_orig_mod."):  # DataParallel and torch.compile add these.
        if all(name.startswith(prefix) for name in state):
            state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    return dict(state)
