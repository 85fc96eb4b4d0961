"""Makes any of transformers' generating architectures small, and tries `enable` on it."""

import contextlib
import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from hf.support import CACHE, generate, left_padded, paths
from paged_attention.hf import PagedCache, enable, explain
from paged_attention.hf._models import uses_interface

# Later mappings take precedence.
CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **getattr(modeling_auto, "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES", {}),
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
MOST_PARAMETERS = 60e6
LAYERS = 4
DEPTH = r"depth|n_layers?|((num|encoder|decoder)_)+(hidden_)?layers"
SIZES = {
    r"sliding_window(_size)?|attention_chunk_size": 8,
    r"indexer_kv_heads": 1,
    r"rotary_dim": 8,
    r"mamba_d_ssm|attention_hidden_size": 128,
    r"codebook_dim": 64,
    r"(mamba|linear)_.*head_dim|mamba_d_head": 16,
    r"mamba_(n|num)_heads": 8,
    r"linear_num_.*heads|index_n_heads": 4,
    r"(mamba_)?n_groups?|topk_group": 1,
    r".*(d_state|state_size|chunk_size|lora_rank)": 16,
    r"qk_(rope|nope)_head_dim": 8,
    r"qk_head_dim|(swa_)?v_head_dim|(global_|swa_|index_)?head_dim|d_kv|kv_channels": 16,
    r".*(key_value|kv)_heads": 2,
    r".*(attention_heads|num_heads)|n_heads?": 4,
    r".*hidden_size.*|d_model|n_embd|embed_dim|dim|.*embedding_size|word_embed_proj_dim": 64,
    r".*(intermediate_size|ffn_dim|ff_dim|mlp_dim).*|d_ff|n_inner": 64,
    r".*experts_per_tok(en)?|moe_(k|topk)|top_k_experts": 2,
    r".*(num|routed|local)_experts": 4,
    r"index_topk": 4,
    r"(decoder_)?vocab_size(_per_layer_input)?": 128,
}


# Settings that some configs leave unset, although their model needs them.
UNSET = {
    "head_dim": 16,
    "attn_layer_indices": [1],
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "vocabulary_map": {"<image>": 100},
}
# Tried in turn, until a model runs.
VARIANTS = (
    {},
    {"mrope_section": [2, 3, 3]},
    {"kv_heads": 4, "head_dim": 8},
    {"kv_heads": 4},
    {"mrope_section": [2, 1, 1]},
    {"num_experts_per_tok": 1},
    {"layer_types": ["linear_attention", "full_attention"] * 2},
    {"layer_types": ["conv", "full_attention"] * 2},
)


def _shrunk(config, depth, changes):
    """The settings of a config and its parts, with small sizes in place of the known large ones."""
    settings = config.to_dict()
    layers = settings.get("num_hidden_layers")
    for name, value in settings.items():
        part = getattr(config, name, None) if name in config.sub_configs else None
        if part is not None:
            settings[name] = _shrunk(part, depth, changes)
        elif name in changes:
            settings[name] = changes[name]
        elif "key_value_heads" in name and "kv_heads" in changes:
            settings[name] = changes["kv_heads"]
        elif value is None:
            settings[name] = UNSET.get(name)
        elif re.search(r"token_(id|index)$", name) and value is not None:
            special = value if isinstance(value, int) else max(value, default=0)
            settings[name] = special if special < 97 else 97 + special % 31
        elif type(value) is int and value > 0:
            sizes = SIZES | ({DEPTH: min(depth, value)} if depth else {})
            small = (size for pattern, size in sizes.items() if re.fullmatch(pattern, name))
            settings[name] = next(small, value)
        elif depth and isinstance(value, list) and len(value) == layers > depth:
            # Keep a layer of each kind, and the last.
            others = [kind for kind in value[1:] if kind != value[0]] or value[1:]
            settings[name] = [value[0], others[0], *value[-depth + 2 :]]
    if "per_layer_config" in settings:
        del settings["per_layer_config"]
    rope = settings.get("rope_parameters")
    if (
        "rope_type" in (rope or {})
        and "mrope_section" in changes
        and "vision" not in config.model_type
    ):
        rope["mrope_section"] = changes["mrope_section"]
    return settings


def _candidates(kind):
    default = transformers.AutoConfig.for_model(kind)
    common = {"is_decoder": True} if not default.is_encoder_decoder else {}
    common |= {"num_kv_shared_layers": 2, "first_k_dense_replace": 1, "pad_token_id": 0}
    for depth in (LAYERS, None):
        for changes in VARIANTS:
            with contextlib.suppress(Exception):
                yield type(default).from_dict(_shrunk(default, depth, common | changes))


def _inputs(model):
    inputs, vision = left_padded(13, 6), getattr(model.config, "vision_config", None)
    needed = inspect.signature(model.generate).parameters.get("pixel_values")
    if needed is not None and needed.default is needed.empty:
        inputs["pixel_values"] = torch.randn(2, 3, vision.image_size, vision.image_size)
    if not model.config.is_encoder_decoder:
        return inputs
    if model.main_input_name == "input_ids":
        return {name: tensor.flip(1) for name, tensor in inputs.items()}
    config = model.config
    if hasattr(config, "num_mel_bins"):
        return {
            "input_features": torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
        }
    return {model.main_input_name: torch.randn(2, 4000)}


def _logits(model, inputs):
    """The same tokens are forced on both models, so that a tie cannot part them."""
    options = {"prefix_allowed_tokens_fn": lambda row, past: [5 + row + len(past) % 50]}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 2
    result = generate(model, inputs, max_new_tokens=4, use_cache=True, num_beams=1, **options)
    return torch.stack(result.logits), getattr(result, CACHE, None)


def small(kind):
    """Returns a model that generates with eager attention, its inputs and its logits, or None."""
    with contextlib.suppress(Exception):
        name = CLASSES[kind]
        model_class = getattr(transformers, name if isinstance(name, str) else name[0])
        for config in _candidates(kind):
            with contextlib.suppress(Exception):
                config._attn_implementation = "eager"
                with torch.device("meta"):
                    if model_class(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                        continue
                torch.manual_seed(0)
                model = model_class(config).float().eval()
                _sharpen(model)
                inputs = _inputs(model)
                logits = _logits(model, inputs)[0]
                if logits.std() > 0 and logits.isfinite().all():
                    return model, inputs, logits
    return None


def _sharpen(model):
    """Initial weights give nearly even attention, or none, which would hide a wrong key."""
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if re.search("att", name, re.I) and isinstance(weight, torch.Tensor) and weight.dim() == 2:
            weight.data.normal_(std=weight.shape[1] ** -0.5)


def outcome(kind):
    """What became of an architecture, why, and whether it uses AttentionInterface."""
    made = small(kind)
    if made is None:
        return "not small", "", False
    model, inputs, expected = made
    layers = [name for name, module in model.named_modules() if uses_interface(module)]
    # Text alone reaches no tower.
    interface = any(not re.search("vis|audio|image", name) for name in layers)
    expected = [expected]
    if model._supports_sdpa:  # where padding's own results leak, stock has two answers
        with contextlib.suppress(Exception):
            twin = copy.deepcopy(model)
            twin.set_attn_implementation("sdpa")
            expected.append(_logits(twin, inputs)[0])
    try:
        enable(model)
    except NotImplementedError as error:
        return "refused", str(error), interface
    try:
        actual, cache = _logits(model, inputs)
    except Exception as error:
        return "wrong", repr(error), interface
    errors = [float((actual - logits).norm() / logits.norm()) for logits in expected]
    if not min(errors) < 1e-4:
        return "wrong", f"the logits are off by {errors[0]:.1e}", interface
    if not errors[0] < 1e-4:
        return "like sdpa", "whose logits are not those of eager", interface
    why = "; ".join({route.reason for route in explain(model) if route.path in ("torch", "stock")})
    if not paths(model).keys() & {"dense", "paged"}:
        return "stock", why, interface
    return "paged" if isinstance(cache, PagedCache) else "dense", why, interface
