"""Development scripts. Run them from the top of the repository with `python -m scripts.NAME`."""
