"""The parts of a layer. Each says which weights it needs, what it keeps, and how it runs."""
