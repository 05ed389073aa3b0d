"""Images in a conversation: from their files to the rows of a step."""
