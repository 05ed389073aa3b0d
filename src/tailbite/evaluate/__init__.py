"""How far a model is from its original, and what fits a device."""
