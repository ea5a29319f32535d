"""Tokenizers and chats: rendering messages with a chat template, and parsing an answer's reasoning and tool calls.

`chat_format.py` is the way in. It takes messages through `history`, `fitting` and `rendering` to a prompt. `parser.py`
reads the answer, and `answer_grammar.py` constrains it, both from the same entries of `syntaxes.py`.
"""
