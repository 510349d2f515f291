"""Which quantised files can be read. They are dequantised on loading, and training never quantises."""

from typing import Any

from suite.common.errors import ConfigError

_METHODS = ("fp8", "fbgemm_fp8", "mxfp4")


def without_quantization(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a config.json, for the dequantised model."""
    plain = dict(fields)
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    if settings := plain.pop("quantization_config", None):
        _check_method(settings)
    return plain


def scale_block(fields: dict[str, Any]) -> list[int] | None:
    """The rows and columns that share a scale, where the config says so."""
    settings = fields.get("quantization_config") or fields.get("text_config", {}).get("quantization_config") or {}
    blocks = [weights.get("block_structure") for weights in _schemes(settings)]
    return settings.get("weight_block_size") or next(filter(None, blocks), None)


def _check_method(settings: dict[str, Any]) -> None:
    method = settings.get("quant_method") or "an unnamed method"
    if method == "compressed-tensors":
        all_fp8 = all((weights.get("type"), weights.get("num_bits")) == ("float", 8) for weights in _schemes(settings))
        transformed = settings.get("transform_config") or settings.get("sparsity_config")
        if all_fp8 and not transformed:
            return
        method = f"{method} other than plain FP8"
    if method not in _METHODS:
        problem = f"`quantization_config` says that the weights are quantised with {method}"
        raise ConfigError(f"{problem}, and only FP8 and MXFP4 files can be read. Use the model's unquantised release.")


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """compressed-tensors describes each group of weights."""
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
