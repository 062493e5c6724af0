"""Text and chats: file readers, record formats, chat templates and the token cache."""
