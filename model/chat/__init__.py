"""Chats as a model spells them: its template, its tool calls and its reasoning."""
