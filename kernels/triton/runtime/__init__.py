"""Declaring, sizing and launching kernels: on a card, in the interpreter, or only to compile them."""
