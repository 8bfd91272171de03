"""Phase 1 with an LLM, through the OpenAI protocol."""
