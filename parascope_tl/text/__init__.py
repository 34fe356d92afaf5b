"""Text and tokens: encoding in context, documents and their boundaries."""
