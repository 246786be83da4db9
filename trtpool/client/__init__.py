"""What a caller uses. Nothing here loads CUDA."""
