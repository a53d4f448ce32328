"""`kerndex.connect`: the session, its connection, and `map`."""
