"""The `latentserve` command. `main.py` declares the commands, and the other modules carry them out."""
