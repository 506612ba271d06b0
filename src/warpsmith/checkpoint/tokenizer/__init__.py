"""Text to token ids and back, from a Hugging Face folder (`huggingface`) or from GGUF metadata (`gguf`)."""
