"""RoBERTa and XLM-RoBERTa: BERT's encoder under other heads, whose positions follow the padding id."""

from keras_seqlab.models.bert.checkpoints.architecture import Architecture, Head
from keras_seqlab.models.bert.checkpoints.bert import BERT


def roberta_heads(name: str, dropout_key: tuple[str, None] | None = ("classifier_dropout", None)) -> dict:
    """`name` begins the names of the classes."""
    two_layers = {"_head_dense": "classifier.dense", "head": "classifier.out_proj"}
    masked_lm = {
        "mlm_head.bias": "lm_head.bias",
        "mlm_head.dense": "lm_head.dense",
        "mlm_head.norm": "lm_head.layer_norm",
    }
    return {
        "encoder": Head(f"{name}Model", {}, reads_pooler=True),
        "classifier": Head(
            f"{name}ForSequenceClassification", two_layers, activation="tanh", dropout_key=dropout_key
        ),
        "tagger": Head(f"{name}ForTokenClassification", {"head": "classifier"}, dropout_key=dropout_key),
        "multiple_choice": Head(f"{name}ForMultipleChoice", {"head": "classifier"}),
        "span_extractor": Head(f"{name}ForQuestionAnswering", {"head": "qa_outputs"}),
        "masked_lm": Head(f"{name}ForMaskedLM", masked_lm, activation="gelu"),
    }


def _table(model_type: str, name: str, vocabulary_size: int) -> Architecture:
    return BERT._replace(
        model_type=model_type,
        class_prefixes=(f"{name}For", f"{name}Model"),
        keys=BERT.keys | {"vocabulary_size": ("vocab_size", vocabulary_size)},
        pad_token_id=1,
        prefix="roberta.",
        heads=roberta_heads(name),
        tied={
            "lm_head.decoder.weight": "embeddings.word_embeddings.weight",
            "lm_head.decoder.bias": "lm_head.bias",
        },
        first_position=lambda pad_token_id: pad_token_id + 1,
    )


ROBERTA = _table("roberta", "Roberta", 50265)
XLM_ROBERTA = _table("xlm-roberta", "XLMRoberta", 30522)
