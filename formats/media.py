"""The media types of bodies."""

JSON = "application/json"
MSGPACK = "application/msgpack"
PROBLEM = "application/problem+json"
REGISTRY = "application/vnd.kerndex.registry"
