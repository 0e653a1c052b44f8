"""Mixture-of-Experts layers: router, dispatchers and experts."""
