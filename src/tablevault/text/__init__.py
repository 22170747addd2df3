"""Text for people: wording, escaping and trees."""
