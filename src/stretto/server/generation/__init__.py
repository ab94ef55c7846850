"""What the routes that generate text share, in the words of OpenAI's chat."""
