"""The GPU's kernels. fused.py gathers the Triton kernels; card.py adds all that only a real card can do."""
