"""OpenAI's HTTP API in front of a loaded model."""
