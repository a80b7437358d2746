"""Families without an implementation of ours: transformers' layers, on our attention, products and head."""
