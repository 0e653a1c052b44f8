"""The code that an export carries if no published family fits. It imports nothing of ours."""
