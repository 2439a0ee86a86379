"""DistilBERT: BERT's encoder without segments or a pooler."""

from keras_seqlab.models.bert.checkpoints.architecture import Architecture, Head

_TWO_LAYERS = {"_head_dense": "pre_classifier", "head": "classifier"}
_MASKED_LM = {
    "mlm_head.bias": "vocab_projector.bias",
    "mlm_head.dense": "vocab_transform",
    "mlm_head.norm": "vocab_layer_norm",
}

DISTILBERT = Architecture(
    model_type="distilbert",
    class_prefixes=("DistilBertFor", "DistilBertModel"),
    keys={
        "vocabulary_size": ("vocab_size", 30522),
        "num_layers": ("n_layers", 6),
        "num_heads": ("n_heads", 12),
        "hidden_dim": ("dim", 768),
        "intermediate_dim": ("hidden_dim", 3072),
        "max_sequence_length": ("max_position_embeddings", 512),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
        "activation": ("activation", "gelu"),
    },
    fixed={"layer_norm_epsilon": 1e-12},
    required={},
    prefix="distilbert.",
    outside_blocks={
        "token_embedding": "embeddings.word_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
    },
    block_prefix="transformer.layer.{}.",
    block={
        "self_attention.query_dense": "attention.q_lin",
        "self_attention.key_dense": "attention.k_lin",
        "self_attention.value_dense": "attention.v_lin",
        "self_attention.output_dense": "attention.out_lin",
        "self_attention_norm": "sa_layer_norm",
        "intermediate_dense": "ffn.lin1",
        "output_dense": "ffn.lin2",
        "feedforward_norm": "output_layer_norm",
    },
    heads={
        "encoder": Head("DistilBertModel", {}),
        "classifier": Head(
            "DistilBertForSequenceClassification",
            _TWO_LAYERS,
            activation="relu",
            dropout_key=("seq_classif_dropout", 0.2),
        ),
        "tagger": Head("DistilBertForTokenClassification", {"head": "classifier"}),
        "multiple_choice": Head("DistilBertForMultipleChoice", _TWO_LAYERS),
        "span_extractor": Head("DistilBertForQuestionAnswering", {"head": "qa_outputs"}),
        "masked_lm": Head("DistilBertForMaskedLM", _MASKED_LM),
    },
    tied={"vocab_projector.weight": "embeddings.word_embeddings.weight"},
)
