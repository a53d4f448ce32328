"""The .kdx file, the builder that makes one, and the other places that artifacts come from."""
