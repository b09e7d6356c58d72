"""Who the tenants are, what they are given, and how they prove it."""
