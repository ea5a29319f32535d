"""Running guessed tokens beside a stream's own, and keeping those that the model then chooses."""
