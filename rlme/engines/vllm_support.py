"""Says whether vLLM can serve a model, before any model loads.

Importing vLLM and a model's code takes many seconds, and reads the environment variables that only
its worker sets. So its list of models, and their base classes, are read from its source files.
"""

import ast
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

_MODELS_PACKAGE = "vllm.model_executor.models"
# vLLM's loader for these writes past the hooks of its own reload, so their experts would keep the old weights.
_NOT_RELOADABLE = ("gpt_oss",)


def find_obstacle(model_config: Any, dtype: str, *, uses_lora: bool = False, reloads: bool = False) -> str:
    """Say why vLLM cannot serve the model in this precision, or return "" where it can.

    An engine `reloads` if it must take whole new weights from a learner.
    """
    if model_config.is_encoder_decoder:
        return "vLLM does not serve encoder-decoder models"
    if obstacle := _architecture_obstacle(model_config, uses_lora):
        return obstacle

    layer_types = getattr(model_config.get_text_config(), "layer_types", None) or []
    if "linear_attention" in layer_types and dtype == "float32":
        return "vLLM's kernels for linear attention take no float32"

    quantization = getattr(model_config, "quantization_config", None)
    if quantization and quantization.get("quant_method") == "mxfp4" and dtype != "bfloat16":
        return "vLLM needs bfloat16 for weights that are quantized as MXFP4"
    if quantization and reloads:
        return "vLLM cannot load whole new weights into a quantized model"
    if reloads and model_config.model_type in _NOT_RELOADABLE:
        return f"vLLM cannot load whole new weights into a {model_config.model_type} model"
    return ""


def _architecture_obstacle(model_config: Any, uses_lora: bool) -> str:
    if not model_config.architectures or not find_spec("vllm"):  # a dry run may plan for another machine
        return ""
    architecture = model_config.architectures[0]
    if architecture not in registered_models():
        return "" if _runs_on_transformers_code(architecture) else f"vLLM does not have {architecture}"
    if uses_lora and not has_lora(*registered_models()[architecture]):
        return f"vLLM has no LoRA for {architecture}"
    return ""


def _runs_on_transformers_code(architecture: str) -> bool:
    """vLLM can serve a model that it lacks with transformers' code, where that code declares itself fit."""
    import transformers

    model_class = getattr(transformers, architecture, None)
    return model_class is not None and model_class.is_backend_compatible()


@cache
def registered_models() -> dict[str, tuple[str, str]]:
    """Read vLLM's registry: the module and the class of each architecture."""
    models = {}
    for node in ast.walk(ast.parse(_source_file(f"{_MODELS_PACKAGE}.registry").read_text("utf-8"))):
        if not isinstance(node, ast.Dict):
            continue
        for key, value in zip(node.keys, node.values, strict=True):
            match key, value:
                case ast.Constant(str(name)), ast.Tuple([ast.Constant(str(module)), ast.Constant(str(class_name))]):
                    models[name] = (module if module.startswith("vllm.") else f"{_MODELS_PACKAGE}.{module}", class_name)
    return models


@cache
def has_lora(module: str, class_name: str) -> bool:
    """Whether one of vLLM's classes descends from its `SupportsLoRA`."""
    if class_name == "SupportsLoRA":
        return True
    if not module.startswith("vllm."):
        return False
    file = _source_file(module)
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            return any(has_lora(module, base.id) for base in node.bases if isinstance(base, ast.Name))
        if isinstance(node, ast.ImportFrom):
            for imported in node.names:
                if (imported.asname or imported.name) == class_name:
                    return has_lora(resolve_name("." * node.level + (node.module or ""), package), imported.name)
    return False


def _source_file(module: str) -> Path:
    spec: Any = find_spec("vllm")
    path = Path(spec.origin).parent.parent.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
