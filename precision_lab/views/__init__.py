"""One folder for each topic, with its numbers, figure, sentences and widget."""
