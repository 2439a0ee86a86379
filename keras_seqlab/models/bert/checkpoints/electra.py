"""ELECTRA: BERT's encoder without a pooler, whose embeddings may be narrower than its blocks."""

from keras_seqlab.models.bert.checkpoints.bert import BERT
from keras_seqlab.models.bert.checkpoints.roberta import roberta_heads

_HEADS = roberta_heads("Electra")
_GENERATOR = {
    "mlm_head.bias": "generator_lm_head.bias",
    "mlm_head.dense": "generator_predictions.dense",
    "mlm_head.norm": "generator_predictions.LayerNorm",
}

ELECTRA = BERT._replace(
    model_type="electra",
    class_prefixes=("ElectraFor", "ElectraModel"),
    keys=BERT.keys
    | {
        "num_heads": ("num_attention_heads", 4),
        "hidden_dim": ("hidden_size", 256),
        "intermediate_dim": ("intermediate_size", 1024),
        "embedding_dim": ("embedding_size", 128),
    },
    prefix="electra.",
    outside_blocks={path: name for path, name in BERT.outside_blocks.items() if path != "pooler"}
    | {"embedding_projection": "embeddings_project"},
    heads=_HEADS
    | {
        "classifier": _HEADS["classifier"]._replace(activation="gelu"),
        "masked_lm": _HEADS["masked_lm"]._replace(layers=_GENERATOR),
    },
    tied={"generator_lm_head.weight": "embeddings.word_embeddings.weight"},
)
