"""Structured output: following a grammar token by token, once a trial has shown that it compiles."""
