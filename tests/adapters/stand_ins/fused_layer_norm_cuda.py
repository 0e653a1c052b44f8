"""Stands in for the extension behind the norms of apex, which only apex calls."""
