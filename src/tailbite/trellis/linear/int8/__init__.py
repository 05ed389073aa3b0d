"""The product of many rows on int8 tensor cores."""
