"""trtpool beside the bare engine, a hand-written loop, Triton and Mosec."""
