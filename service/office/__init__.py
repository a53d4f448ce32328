"""What a server has only once, and how its HTTP processes reach that."""
