"""A CPU stand-in for the parts of NVIDIA apex that the adapter calls, with their signatures."""
