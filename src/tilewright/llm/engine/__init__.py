"""The one engine behind every call and the server. It knows tokens, and no text."""
