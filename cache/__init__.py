"""Where state lives: KV blocks in all their tiers, the prefix directory, and stored results."""
