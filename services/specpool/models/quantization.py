"""What a config's `quantization_config` says of its weights. It needs no weights, so a refusal comes before them."""

from collections.abc import Callable
from typing import Any, NamedTuple

_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")


class SchemeError(ValueError):
    """It names a scheme that no reader takes."""


class Grid(NamedTuple):
    """One way in which a checkpoint's matrices may be quantized. A module's tensors tell which is its own."""

    form: str  # int4, int8 or fp8
    rows: int  # a block of so many rows and columns shares a scale. 0 stands for all of them
    columns: int
    has_zeros: bool = False
    has_order: bool = False  # each column has the index of its group


class Scheme(NamedTuple):
    method: str
    name: str  # for a worker's status
    grids: tuple[Grid, ...] = ()
    lowers_zeros: bool = False  # GPTQ's first format stores each zero point less one


def published_scheme(config: Any) -> Scheme | None:
    """Reads a transformers config. `compression_config` is what compressed-tensors first called the field."""
    names, configs = ("quantization_config", "compression_config"), (config, config.get_text_config())
    if not (fields := next(filter(None, (getattr(each, name, None) for name in names for each in configs)), None)):
        return None
    try:
        is_bitsandbytes = fields.get("load_in_4bit") or fields.get("load_in_8bit")
        method = str(fields.get("quant_method", "bitsandbytes" if is_bitsandbytes else "no quant_method")).lower()
        if method not in _PARSERS:
            raise SchemeError(f"{method} {fields.get('quant_algo') or ''}".strip())
        return _PARSERS[method](fields)
    except SchemeError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SchemeError(f"a malformed quantization_config ({type(error).__name__}: {error})") from error


def _compressed_tensors(fields: dict[str, Any]) -> Scheme:
    if (sparsity := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise SchemeError(f"compressed-tensors' sparse format {sparsity}")
    if fields.get("transform_config"):
        raise SchemeError("compressed-tensors' transforms")
    grids = []
    for group in (fields.get("config_groups") or {}).values():
        layout = group.get("format") or fields.get("format", "naive-quantized")
        if layout not in (*_COMPRESSED_FORMATS, "dense"):
            raise SchemeError(f"compressed-tensors' format {layout}")
        if group.get("weights") and layout != "dense":
            grids.append(_compressed_grid(group["weights"]))
    return Scheme("compressed-tensors", "/".join(sorted({grid.form for grid in grids})) or "none", tuple(grids))


def _compressed_grid(weights: dict[str, Any]) -> Grid:
    kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    if not (form := {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8"}.get((kind, bits))):
        raise SchemeError(f"compressed-tensors' {bits}-bit {kind} weights")
    strategy = weights.get("strategy") or ("tensor" if not size else "channel" if size < 0 else "group")
    blocks: dict[str, Any] = {"tensor": (0, 0), "channel": (1, 0), "group": (1, size)}
    blocks["block"] = weights.get("block_structure")
    if strategy not in blocks:
        raise SchemeError(f"compressed-tensors' {strategy} strategy")
    rows, columns = blocks[strategy]
    has_zeros, has_order = not weights.get("symmetric", True), weights.get("actorder") in (True, "group", "dynamic")
    if has_zeros and rows != 1:
        raise SchemeError(f"compressed-tensors' asymmetric {strategy} strategy")
    return _checked("compressed-tensors", Grid(form, rows, columns, has_zeros, has_order))


def _fp8(fields: dict[str, Any]) -> Scheme:
    for name, usual in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if (fields.get(name) or usual) != usual:
            raise SchemeError(f"fp8 with {name} {fields[name]}")
    if block := fields.get("weight_block_size"):
        rows, columns = block
        return Scheme("fp8", "fp8", (_checked("fp8", Grid("fp8", rows, columns)),))
    # Without the field, vLLM takes one scale for a tensor, and transformers its usual blocks.
    return Scheme("fp8", "fp8", (Grid("fp8", 0, 0), Grid("fp8", 1, 0), Grid("fp8", 128, 128)))


def _awq(fields: dict[str, Any]) -> Scheme:
    layout = "llm-awq" if fields.get("backend") == "llm-awq" else fields.get("version") or fields.get("format", "gemm")
    if layout.lower() != "gemm":
        raise SchemeError(f"AWQ's {layout} layout")
    if (bits := fields.get("bits", 4)) != 4:
        raise SchemeError(f"{bits}-bit AWQ")
    if not fields.get("zero_point", True):
        raise SchemeError("AWQ without zero points")
    return Scheme("awq", "awq", (_checked("AWQ", Grid("int4", 1, _group(fields), has_zeros=True)),))


def _gptq(fields: dict[str, Any]) -> Scheme:
    layout = fields.get("checkpoint_format") or fields.get("format") or "gptq"
    layout = "marlin" if fields.get("is_marlin_format") else layout.lower()
    if layout not in ("gptq", "gptq_v2"):
        raise SchemeError(f"GPTQ's {layout} layout")
    if fields.get("pack_dtype", "int32") != "int32":
        raise SchemeError(f"GPTQ packed in {fields['pack_dtype']}")
    if extra := next(filter(fields.get, ("adapter", "rotation")), None):
        raise SchemeError(f"GPTQ's {extra}")
    # `dynamic` has other settings for the modules that match its patterns. One with a minus leaves them as floats.
    changes: list[dict[str, Any]] = [{}]
    changes += [each for pattern, each in (fields.get("dynamic") or {}).items() if not pattern.startswith("-:")]
    return Scheme("gptq", "gptq", tuple(_gptq_grid(fields | each) for each in changes), layout == "gptq")


def _gptq_grid(fields: dict[str, Any]) -> Grid:
    if fields["bits"] not in (4, 8):
        raise SchemeError(f"{fields['bits']}-bit GPTQ")
    group = _group(fields)
    has_order = bool(group and fields.get("desc_act") and not fields.get("static_groups"))
    return _checked("GPTQ", Grid(f"int{fields['bits']}", 1, group, not fields.get("sym", True), has_order))


def _group(fields: dict[str, Any]) -> int:
    size: int = fields.get("group_size", 128)
    return 0 if size == -1 else size


def _checked(method: str, grid: Grid) -> Grid:
    if grid.has_zeros and grid.form != "int4":
        raise SchemeError(f"asymmetric 8-bit {method}")
    if not all(type(size) is int and size >= 0 for size in (grid.rows, grid.columns)):
        raise SchemeError(f"{method} with a scale for each {grid.rows!r} by {grid.columns!r} weights")
    if grid.columns % (least := 32 if grid.form == "int4" else 16):
        raise SchemeError(f"{method} in groups of {grid.columns}, which is no multiple of {least}")
    return grid


_PARSERS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda fields: Scheme("mxfp4", "mxfp4"),
}
