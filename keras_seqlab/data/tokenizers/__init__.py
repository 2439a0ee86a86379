"""From text to token ids, and to the padded sequences that a model reads."""
