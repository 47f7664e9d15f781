"""The draft service: guesses tokens."""
