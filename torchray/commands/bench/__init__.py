"""`torchray bench`: times a whole step, and its segments apart."""
