"""Where state lives: block keys, the block pool, KV pages and the prefix directory."""
