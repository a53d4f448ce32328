"""From a call to a launch: binding arguments, the backends, and what they keep between launches."""
