"""MPNet: RoBERTa without segments, and with a bias on each attention score for the tokens' distance."""

from keras_seqlab.models.bert.checkpoints.roberta import ROBERTA, roberta_heads

MPNET = ROBERTA._replace(
    model_type="mpnet",
    class_prefixes=("MPNetFor", "MPNetModel"),
    keys={name: key for name, key in ROBERTA.keys.items() if name != "num_segments"}
    | {"vocabulary_size": ("vocab_size", 30527)},
    required={"relative_attention_num_buckets": 32},
    prefix="mpnet.",
    outside_blocks={
        "token_embedding": "embeddings.word_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "relative_bias": "encoder.relative_attention_bias",
        "pooler": "pooler.dense",
    },
    block=ROBERTA.block
    | {
        "self_attention.query_dense": "attention.attn.q",
        "self_attention.key_dense": "attention.attn.k",
        "self_attention.value_dense": "attention.attn.v",
        "self_attention.output_dense": "attention.attn.o",
        "self_attention_norm": "attention.LayerNorm",
    },
    heads=roberta_heads("MPNet", dropout_key=None),
    first_position=lambda pad_token_id: 2,  # whatever config.json says
)
