"""How ranks are laid out, how they exchange tensors, and which tokens and layers each one holds."""
