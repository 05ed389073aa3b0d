"""The folder that a conversion writes, and its work in progress."""
