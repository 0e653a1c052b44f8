"""Which Hugging Face model is which of ours. Nothing here needs weights or `transformers`."""
