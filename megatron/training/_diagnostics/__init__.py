"""How a run explains itself: slow steps, hangs, slow links, sick routers and bad steps."""
