"""What a payload says about itself, and whether a variant agrees with it."""
