"""General utilities that are independent of few-shot learning."""
