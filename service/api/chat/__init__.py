"""What the chat protocols share: tools, the conversation, and the answer as content blocks."""
