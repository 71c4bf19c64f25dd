"""Loading Hugging Face models and running them over token trees."""
