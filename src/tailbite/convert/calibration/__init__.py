"""The text on which a conversion is calibrated."""
