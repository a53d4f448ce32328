"""The server, its workers, and the client that talks to them."""
