"""OpenAI's and Anthropic's protocols over one engine."""
