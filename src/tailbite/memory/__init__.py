"""Every tensor that outlives a step: pages, exact tokens, statistics and recurrent states, and who holds which."""
