"""`ton probe`: what training is likely to save, and how long it will take."""
