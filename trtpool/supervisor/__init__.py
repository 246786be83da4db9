"""The process that admits jobs, forms batches and keeps the workers alive."""
