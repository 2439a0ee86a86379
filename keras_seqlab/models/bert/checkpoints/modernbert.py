"""ModernBERT: gated pre-norm blocks without biases, with rotary positions and local attention."""

from keras_seqlab._types import Config
from keras_seqlab.models.bert.checkpoints.architecture import Architecture, Head

_LABELS = {"_head_dense": "head.dense", "_head_norm": "head.norm", "head": "classifier"}
_MASKED_LM = {"mlm_head.bias": "decoder.bias", "mlm_head.dense": "head.dense", "mlm_head.norm": "head.norm"}
_DROPOUT = ("classifier_dropout", 0.0)
_BASES = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}


def _reading(config: Config) -> Config:
    """In the keys of `transformers` 4, which version 5 reads too."""
    config = dict(config)
    if config.get("local_rope_theta", 0) is None:
        config["local_rope_theta"] = config.get("global_rope_theta", 160_000.0)
    for kind, key in _BASES.items():
        rotary = ((config.get("rope_parameters") or {}).get(kind) or {}) | (config.get("rope_scaling") or {})
        config |= {key: rotary["rope_theta"]} if "rope_theta" in rotary else {}
        if (scaling := rotary.get("rope_type", rotary.get("type", "default"))) != "default":
            config["rope_type"] = scaling
    if kinds := config.pop("layer_types", None):
        is_global = [kind == "full_attention" for kind in kinds]
        every = config["global_attn_every_n_layers"] = [*is_global, True].index(True, 1)
        if is_global != [index % every == 0 for index in range(len(kinds))]:
            config["layer_types"] = kinds
    return config


def _writing(config: Config) -> Config:
    # The default ids would lie outside a smaller vocabulary.
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
    return ids | config | {"embedding_dropout": config["mlp_dropout"]}


MODERNBERT = Architecture(
    model_type="modernbert",
    class_prefixes=("ModernBertFor", "ModernBertModel"),
    keys={
        "vocabulary_size": ("vocab_size", 50368),
        "num_layers": ("num_hidden_layers", 22),
        "num_heads": ("num_attention_heads", 12),
        "hidden_dim": ("hidden_size", 768),
        "intermediate_dim": ("intermediate_size", 1152),
        "max_sequence_length": ("max_position_embeddings", 8192),
        "dropout": ("mlp_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "layer_norm_epsilon": ("norm_eps", 1e-5),
        "activation": ("hidden_activation", "gelu"),
        "head_activation": ("classifier_activation", "gelu"),
        "local_attention": ("local_attention", 128),
        "global_every": ("global_attn_every_n_layers", 3),
        "rotary_base": ("global_rope_theta", 160_000.0),
        "local_rotary_base": ("local_rope_theta", 10_000.0),
    },
    required={
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias", "is_causal"), False),
        "decoder_bias": True,
        "rope_type": "default",
        "layer_types": None,  # `_reading` leaves only those that follow no period
    },
    block_options={"normalize_first": True, "gated": True, "rotary": True, "use_bias": False},
    prefix="model.",
    outside_blocks={
        "token_embedding": "embeddings.tok_embeddings",
        "embedding_norm": "embeddings.norm",
        "final_norm": "final_norm",
    },
    block_prefix="layers.{}.",
    block={
        "self_attention.query_dense": "attn.Wqkv",
        "self_attention.key_dense": "attn.Wqkv",
        "self_attention.value_dense": "attn.Wqkv",
        "self_attention.output_dense": "attn.Wo",
        "self_attention_norm": "attn_norm",
        "intermediate_dense": "mlp.Wi",
        "gated_dense": "mlp.Wi",
        "output_dense": "mlp.Wo",
        "feedforward_norm": "mlp_norm",
    },
    heads={
        "encoder": Head("ModernBertModel", {}),
        "classifier": Head(
            "ModernBertForSequenceClassification",
            _LABELS,
            dropout_key=_DROPOUT,
            pooling_key="classifier_pooling",
        ),
        "tagger": Head("ModernBertForTokenClassification", _LABELS, dropout_key=_DROPOUT),
        "multiple_choice": Head("ModernBertForMultipleChoice", _LABELS),
        "span_extractor": Head("ModernBertForQuestionAnswering", _LABELS),
        "masked_lm": Head("ModernBertForMaskedLM", _MASKED_LM),
    },
    tied={"decoder.weight": "embeddings.tok_embeddings.weight"},
    reading=_reading,
    writing=_writing,
)
