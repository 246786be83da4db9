"""Pictures in, answers out: decoding, resizing and postprocessing. Importing this loads no library."""
