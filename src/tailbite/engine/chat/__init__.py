"""Conversations: from messages and tools to a prompt, and from an answer to reasoning, content and calls of tools."""
