"""Answers and chats on a terminal."""
