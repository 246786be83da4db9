"""Load a pool from several processes, and measure what it does."""
