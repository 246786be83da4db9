"""The process that owns one device and runs batches on it."""
