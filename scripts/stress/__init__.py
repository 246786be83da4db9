"""Stress runs that check every answer: load, soak, chaos, overload and reload."""
