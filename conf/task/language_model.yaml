# Cross-entropy and perplexity of the next token.
name: language_model
