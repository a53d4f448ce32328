"""Workers on a Ray cluster. Nothing else in kerndex imports ray."""
