"""Training a face-recognition backbone from scratch, or a head on cached embeddings."""
