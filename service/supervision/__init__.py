"""The workers of one machine, as the process that starts them sees them."""
