"""What a run reports, and how it explains slow steps, hangs, sick routers and bad steps."""
