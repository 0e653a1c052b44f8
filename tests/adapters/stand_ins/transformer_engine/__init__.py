"""A CPU stand-in for the parts of Transformer Engine that the adapter calls, with the signatures of 2.21."""

__version__ = "2.21.0"
