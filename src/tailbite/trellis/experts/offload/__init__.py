"""Experts that lie on the host. The card fetches those that are chosen, and keeps the most used."""
