"""Weights to and from other formats. Each loader gives a `model.Model`, which any saver can write."""
