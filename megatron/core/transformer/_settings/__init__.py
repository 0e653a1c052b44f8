"""The fields of `TransformerConfig`, by subject, and what makes them impossible.

A rule's message names the flags, their values and a way out. Rules also run on a parsed command line, so they
read only flags.
"""
