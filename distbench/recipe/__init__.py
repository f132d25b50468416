"""The levers of recipe=tuned. None of them changes the mathematics."""
