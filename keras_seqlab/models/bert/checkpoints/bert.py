"""BERT's checkpoints."""

from keras_seqlab.models.bert.checkpoints.architecture import Architecture, Head

_LABELS, _DROPOUT = {"head": "classifier"}, ("classifier_dropout", None)
_MASKED_LM = {
    "mlm_head.bias": "cls.predictions.bias",
    "mlm_head.dense": "cls.predictions.transform.dense",
    "mlm_head.norm": "cls.predictions.transform.LayerNorm",
}
_NEXT_SENTENCE = {"nsp_head.dense": "cls.seq_relationship"}

BERT = Architecture(
    model_type="bert",
    class_prefixes=("BertFor", "BertModel"),
    keys={
        "vocabulary_size": ("vocab_size", 30522),
        "num_layers": ("num_hidden_layers", 12),
        "num_heads": ("num_attention_heads", 12),
        "hidden_dim": ("hidden_size", 768),
        "intermediate_dim": ("intermediate_size", 3072),
        "max_sequence_length": ("max_position_embeddings", 512),
        "num_segments": ("type_vocab_size", 2),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "layer_norm_epsilon": ("layer_norm_eps", 1e-12),
        "activation": ("hidden_act", "gelu"),
    },
    required={"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
    prefix="bert.",
    outside_blocks={
        "token_embedding": "embeddings.word_embeddings",
        "segment_embedding": "embeddings.token_type_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
    },
    block_prefix="encoder.layer.{}.",
    block={
        "self_attention.query_dense": "attention.self.query",
        "self_attention.key_dense": "attention.self.key",
        "self_attention.value_dense": "attention.self.value",
        "self_attention.output_dense": "attention.output.dense",
        "self_attention_norm": "attention.output.LayerNorm",
        "intermediate_dense": "intermediate.dense",
        "output_dense": "output.dense",
        "feedforward_norm": "output.LayerNorm",
    },
    heads={
        "encoder": Head("BertModel", {}, reads_pooler=True),
        "classifier": Head("BertForSequenceClassification", _LABELS, reads_pooler=True, dropout_key=_DROPOUT),
        "tagger": Head("BertForTokenClassification", _LABELS, dropout_key=_DROPOUT),
        # We lack this model, but its head must not be taken for one of the two above.
        "multiple_choice": Head("BertForMultipleChoice", _LABELS),
        "span_extractor": Head("BertForQuestionAnswering", {"head": "qa_outputs"}),
        "masked_lm": Head("BertForMaskedLM", _MASKED_LM),
        "pretrainer": Head("BertForPreTraining", _MASKED_LM | _NEXT_SENTENCE, reads_pooler=True),
    },
    tied={
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
)
