"""Structured outputs: compiling a JSON schema, or a client's grammar, into llguidance's dialect of Lark.

llguidance has its own schema compiler, but it fixes the order of an object's keys, and lets only control characters
be escaped in a string that has a pattern. Either bends what a model meant into something else that fits.
"""
