"""The working memory of batches, and its limits."""
