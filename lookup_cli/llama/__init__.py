"""All that calls llama.cpp: models, contexts, tokenizers and samplers."""
