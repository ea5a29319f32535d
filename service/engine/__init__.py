"""The inference engine, with no HTTP. `engine.py` and `request.py` are its public modules, and the place to start."""
