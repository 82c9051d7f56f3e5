"""Loading a model, reading its tokens, and running it up to its head."""
