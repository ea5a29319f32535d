"""What the protocols for chats share. Each of those is then only its fields, its events and its errors."""
