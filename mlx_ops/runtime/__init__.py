"""How a kernel gets run: backends, launches, caches, tuning and derivative rules."""
