name: embedding
