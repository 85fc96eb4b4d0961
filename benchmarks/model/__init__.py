"""A real model in transformers, with and without `enable`."""
