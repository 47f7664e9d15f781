"""Model files, configs and tokenizers, without torch."""
