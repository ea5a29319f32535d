"""From a JSON schema to a grammar in llguidance's Lark.

llguidance has a compiler of its own, but it fixes the order of an object's keys, and lets only control characters be
escaped in a string that has a pattern. Either bends what a model meant into something else that fits.
"""
