"""Layers that carry a state of fixed size along the sequence, in place of attention."""
