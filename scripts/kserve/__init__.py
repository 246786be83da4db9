"""Tiny models and awkward requests, for comparing trtpool's gateway with a real Triton."""
