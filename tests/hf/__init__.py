"""paged_attention.hf on small random models, against transformers' own attention and caches."""
