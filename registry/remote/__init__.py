"""Registries that are reached over HTTP: on a server, or as a file on any static host."""
