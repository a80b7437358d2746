"""The GPU's back end: Triton kernels and cuBLAS. Only card.py and ipc.py need a card."""
