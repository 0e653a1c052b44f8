"""Token files, and the order in which training samples are cut from them."""
