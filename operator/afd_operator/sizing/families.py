"""Turns a config.json into a Model. Keys mean different things in different families."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from afd_operator.api.names import Json
from afd_operator.api.schema import either
from afd_operator.sizing.fields import Fields
from afd_operator.sizing.model import Attention, Model
from afd_operator.sizing.quantization import read_precision

# A mailbox numbers layers in 10 bits.
_MOST_LAYERS = 1024
_MOST_EXPERTS = 65536


def _grouped(config: Fields) -> Attention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", default=heads, most=heads)
    width = config.count("head_dim", default=max(hidden // heads, 1))
    return Attention(
        "GQA",
        heads,
        kv_heads,
        head_weights=2 * hidden * heads * width,
        kv_weights=2 * hidden * kv_heads * width,
        whole_weights=0,
        kv_values=2 * width,
        head_flops=4 * width,
    )


def _windowed(config: Fields) -> Attention:
    return replace(_grouped(config), window=config.count("sliding_window", default=0) or None)


def _latent(config: Fields) -> Attention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    rank, rope = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    key, value = config.count("qk_nope_head_dim"), config.count("v_head_dim")
    query_rank = config.count("q_lora_rank", default=0, least=0)
    query = (query_rank or hidden) * (key + rope)
    return Attention(
        "MLA",
        heads,
        kv_heads=1,
        head_weights=heads * (query + rank * (key + value) + value * hidden),
        kv_weights=hidden * (rank + rope),
        whole_weights=hidden * query_rank,
        kv_values=rank + rope,
        # Decoding scores and sums the latent vectors themselves.
        head_flops=2 * (2 * rank + rope),
    )


def _sparse(config: Fields) -> Attention:
    latent, hidden = _latent(config), config.count("hidden_size")
    heads, width = config.count("index_n_heads"), config.count("index_head_dim")
    indexer = config.count("q_lora_rank") * heads * width + hidden * (width + heads)
    return replace(
        latent,
        kind="sparse MLA",
        whole_weights=latent.whole_weights + indexer,
        selected=config.count("index_topk"),
        # An FP8 key and its float32 scale.
        index_bytes=width + 4,
        index_flops=2 * heads * width,
        shares_index=config.count("index_topk_freq", default=1, least=0) > 1
        or "S" in str(config.values.get("index_topk_pattern", "")),
    )


def _after_dense_layers(config: Fields, layers: range) -> list[int]:
    first = config.count("first_k_dense_replace", least=0)
    every = config.count("moe_layer_freq", default=1)
    return [layer for layer in layers if layer >= first and layer % every == 0]


def _all_but_listed(config: Fields, layers: range) -> list[int]:
    dense = config.items("mlp_only_layers", int)
    every = config.count("decoder_sparse_step", default=1)
    return [layer for layer in layers if layer not in dense and (layer + 1) % every == 0]


def _shared_by_count(config: Fields) -> int:
    count = config.count("n_shared_experts", default=0, least=0)
    return count * config.count("moe_intermediate_size")


@dataclass(frozen=True)
class Family:
    attention: Callable[[Fields], Attention] = _grouped
    moe_layers: Callable[[Fields, range], list[int]] = lambda _, layers: list(layers)
    expert_width: str = "moe_intermediate_size"
    shared_width: Callable[[Fields], int] = lambda _: 0
    # The FFN block's name in a checkpoint.
    block: str = "mlp"


_DEEPSEEK = Family(_latent, _after_dense_layers, shared_width=_shared_by_count)
FAMILIES: Mapping[str, Family] = {
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": replace(_DEEPSEEK, attention=_sparse),
    "glm4_moe": replace(_DEEPSEEK, attention=_grouped),
    "glm_moe_dsa": replace(_DEEPSEEK, attention=_sparse),
    "granitemoe": Family(expert_width="intermediate_size", block="block_sparse_moe"),
    "kimi_k2": _DEEPSEEK,
    "llama": Family(moe_layers=lambda *_: []),
    "mixtral": Family(_windowed, expert_width="intermediate_size", block="block_sparse_moe"),
    "olmoe": Family(expert_width="intermediate_size"),
    "qwen2_moe": Family(
        moe_layers=_all_but_listed,
        shared_width=lambda config: config.count("shared_expert_intermediate_size", least=0),
    ),
    "qwen3_moe": Family(moe_layers=_all_but_listed),
}


def read_model(document: Json, *, fp8_weights: bool = False, fp8_cache: bool = False) -> Model:
    config = Fields(document)
    if "vision_config" in config.values:
        raise config.error("model_type", "sizes are known for text models only")
    if (family := FAMILIES.get(name := config.text("model_type"))) is None:
        raise config.error("model_type", f"sizes are known for {either([*FAMILIES])}")
    layers = range(config.count("num_hidden_layers", most=_MOST_LAYERS))
    moe_layers = family.moe_layers(config, layers)
    precision = read_precision(config, layers, moe_layers, family.block, fp8_weights)
    dense = Model(
        family=name,
        layers=len(layers),
        moe_layers=len(moe_layers),
        hidden=config.count("hidden_size"),
        vocabulary=config.count("vocab_size"),
        tied_head=config.flag("tie_word_embeddings"),
        longest=config.count("max_position_embeddings", default=0) or None,
        attention=family.attention(config),
        dense_width=config.count("intermediate_size") if len(moe_layers) < len(layers) else 0,
        experts=0,
        experts_per_token=0,
        expert_width=0,
        shared_width=0,
        precision=replace(precision, fp8_cache=True) if fp8_cache else precision,
    )
    if not moe_layers:
        return dense
    spellings = ("num_experts", "n_routed_experts", "num_local_experts")
    experts = config.count(*spellings, most=_MOST_EXPERTS)
    return replace(
        dense,
        experts=experts,
        experts_per_token=config.count("num_experts_per_tok", most=experts),
        expert_width=config.count(family.expert_width),
        shared_width=family.shared_width(config),
    )
