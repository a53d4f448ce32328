"""The page at `/`, for people to browse a server."""
