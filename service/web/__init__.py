"""What answers HTTP, from the socket up to the routes."""
